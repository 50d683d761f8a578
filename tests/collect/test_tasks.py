import contextlib
import os

from shmvec.collect.tasks import finish_tasks, map_tasks, start_task
from shmvec.collect.weights import SharedWeights
from shmvec.engine.engine import Engine
from tests.collect.episode_envs import Dice, first_time


def two_workers():
    return contextlib.closing(Engine([Dice] * 2, {"num_workers": 2, "max_restarts": 1}))


def test_more_tasks_than_a_pipe_holds_survive_a_death(tmp_path):
    def square(session, index, path):
        if index == 10_000 and first_time(path):
            os._exit(1)
        return index * index

    with two_workers() as engine:
        assert map_tasks(engine, square, 20_000, tmp_path / "once") == [
            index * index for index in range(20_000)
        ]
        assert engine.client.stats()["restarts"] == 1


def test_a_replacement_gets_the_latest_weights(tmp_path):
    def install(session, weights, version):
        session.state["weights"] = weights, version

    def read(session, path):
        return os._exit(1) if first_time(path) else session.state["weights"]

    with two_workers() as engine:
        for version in 1, 2:
            finish_tasks(engine, SharedWeights({"w": 10 * version}, version).send(engine, install))
        assert finish_tasks(engine, [start_task(engine, 1, read, tmp_path / "once")]) == [({"w": 20}, 2)]
