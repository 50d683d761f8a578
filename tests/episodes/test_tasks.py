import contextlib
import os

from shmvec.episodes.tasks import map_tasks
from shmvec.stepping.stepper import Stepper
from tests.episodes.episode_envs import FORK, Dice, first_time


def test_more_tasks_than_a_pipe_holds_survive_a_death(tmp_path):
    def square(session, index, path):
        if index == 10_000 and first_time(path):
            os._exit(1)
        return index * index

    with contextlib.closing(Stepper([Dice] * 2, {"num_workers": 2, "max_restarts": 1} | FORK)) as engine:
        assert map_tasks(engine.group, square, 20_000, tmp_path / "once") == [
            index * index for index in range(20_000)
        ]
        assert engine.group.stats()["restarts"] == 1
