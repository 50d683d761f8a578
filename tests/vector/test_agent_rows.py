"""The Gymnasium and SB3 views with one row for each agent. Relay's rows are "b", "a", "c"."""

import gc
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import vector
from mpe2 import simple_speaker_listener_v4, simple_spread_v4
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

from shmvec import MultiAgentVecEnv, UsageError
from tests.support import assert_same
from tests.vector.agent_envs import NestedRelay, Relay, serial_step

RELAYS = [partial(Relay, 4), partial(Relay, 5)]
ACTIONS = np.arange(10, 16)


def test_rows_of_a_real_env_equal_a_serial_run():
    make = partial(simple_spread_v4.parallel_env, max_cycles=5, continuous_actions=True)
    serial = [make(), make()]
    first = [obs for index, env in enumerate(serial) for obs in env.reset(seed=3 + index)[0].values()]
    with MultiAgentVecEnv([make] * 2, num_workers=2, start_method="fork").as_vector_env() as rows:
        assert isinstance(rows, gym.vector.VectorEnv)
        assert (rows.num_envs, rows.single_action_space) == (6, serial[0].action_space("agent_0"))
        assert_same(rows.reset(seed=3)[0], np.stack(first))
        rows.action_space.seed(0)
        for _ in range(12):
            actions = rows.action_space.sample()
            obs, rewards, terminated, truncated, infos = rows.step(actions)
            steps = [
                serial_step(env, dict(zip(env.possible_agents, part, strict=True)))
                for env, part in zip(serial, np.split(actions, 2), strict=True)
            ]
            assert obs in rows.observation_space
            for part, got in enumerate([obs, rewards, terminated, truncated]):
                assert_same(got, np.array([value for step in steps for value in step[part].values()]))
            finals = [obs for step in steps if step.final for obs in step.final[0].values()]
            assert_same(list(infos.get("final_obs", [])), finals)
    assert rows.closed


def test_flags_wait_for_the_end_of_the_episode():
    with MultiAgentVecEnv(RELAYS, num_workers=0).as_vector_env() as rows:
        assert rows.metadata["autoreset_mode"] is gym.vector.AutoresetMode.SAME_STEP
        rows.reset(seed=20)
        steps, alive = zip(*[(rows.step(ACTIONS), rows.alive[:3].tolist()) for _ in range(4)], strict=True)
    obs, rewards, terminated, truncated, infos = zip(*steps, strict=True)
    assert [each[0].tolist() for each in obs] == [[20, 1, 10], [20, 2, 10], [0, 0, 0], [20, 0, 0]]
    assert np.array(rewards)[:, :3].tolist() == [[10, 11, 0], [10, 11, 0], [0, 11, 0], [0, 11, 12]]
    assert np.array(alive, int).tolist() == [[1, 1, 0], [0, 1, 0], [0, 1, 1], [1, 1, 0]]
    assert np.argwhere(terminated).tolist() == [[3, 0]]
    assert np.argwhere(truncated).tolist() == [[3, 1], [3, 2]]
    assert np.stack(infos[3]["final_obs"][:3]).tolist() == [[0, 0, 0], [20, 4, 11], [20, 4, 12]]
    assert infos[3]["_final_obs"].tolist() == [True] * 3 + [False] * 3
    assert infos[3]["final_info"]["t"].tolist() == [0, 4, 4, 0, 0, 0]


def test_gymnasiums_wrappers_take_the_rows():
    with MultiAgentVecEnv(RELAYS, autoreset_mode="NextStep", num_workers=0) as envs:
        rows = vector.RecordEpisodeStatistics(vector.NormalizeObservation(envs.as_vector_env()))
        rows.reset(seed=0)
        for _ in range(9):
            rows.step(ACTIONS)
        assert list(rows.return_queue) == [20, 44, 12, 26, 70, 30, 20, 44, 12]
        assert list(rows.length_queue) == [4, 4, 4, 5, 5, 5, 4, 4, 4]
        del rows
        gc.collect()
        assert envs.get_attr("length") == [4, 5]


def test_the_sb3_view_follows_the_vec_env_contract():
    with MultiAgentVecEnv(RELAYS, num_workers=2, start_method="fork").as_sb3() as rows:
        assert isinstance(rows, VecEnv)
        assert (rows.num_envs, rows.render_mode, rows.metadata["render_fps"]) == (6, None, 7)
        monitor = VecMonitor(rows)
        assert monitor.seed(20) == [20, 20, 20, 21, 21, 21]
        monitor.set_options({"level": 2})
        assert monitor.reset()[:, 0].tolist() == [20, 20, 0, 21, 21, 0]
        assert rows.get_attr("options", -1) == [{"level": 2}]
        assert rows.reset_infos == [{}, {"first": True}, {}] * 2
        steps = [monitor.step(ACTIONS) for _ in range(4)]
        assert np.argwhere([step[2] for step in steps]).tolist() == [[3, 0], [3, 1], [3, 2]]
        infos = steps[3][3]
        assert [info["TimeLimit.truncated"] for info in infos] == [False, True, True, False, False, False]
        assert [info["episode"]["r"] for info in infos[:3]] == [20, 44, 12]
        assert infos[1]["terminal_observation"].tolist() == [20, 4, 11]
        assert (infos[1]["t"], rows.reset_infos[1]) == (4, {"first": True})
        assert rows.alive.tolist() == [True, True, False, False, True, True]
        rows.set_attr("length", 9, [4])
        assert rows.get_attr("length") == [4, 4, 4, 9, 9, 9]
        assert rows.env_method("count", indices=[5, 0, 1]) == [1, 1, 1]


def test_nested_spaces():
    with MultiAgentVecEnv([NestedRelay] * 2, num_workers=1) as envs:
        by_gymnasium, by_sb3 = envs.as_vector_env(), envs.as_sb3()
        by_gymnasium.reset(seed=0)
        first = by_gymnasium.step({"pick": ACTIONS})[0]
        second = by_sb3.step([{"pick": action} for action in ACTIONS])[0]
    for obs in first, second:
        assert obs["name"] == ("b", "a", None) * 2
        assert obs["numbers"][:, 2].tolist() == [10, 11, 0, 13, 14, 0]


def test_what_rows_cannot_do_is_refused():
    with MultiAgentVecEnv([simple_speaker_listener_v4.parallel_env], num_workers=0) as envs:
        for view in envs.as_vector_env, envs.as_sb3:
            with pytest.raises(UsageError, match=r"equal observation spaces, but 'speaker_0' has"):
                view()
    with MultiAgentVecEnv(RELAYS, autoreset_mode="NextStep", num_workers=0) as envs:
        with pytest.raises(UsageError, match='needs autoreset_mode="SameStep"'):
            envs.as_sb3()
        rows = envs.as_vector_env()
        with pytest.raises(ValueError, match="reset together"):
            rows.reset(options={"reset_mask": np.ones(6, bool)})
        rows.reset()
        with pytest.raises(ValueError, match="2 entries, but there are 6 rows"):
            rows.step([0, 0])
