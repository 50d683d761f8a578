"""Driver against a serial loop over the same envs."""

import os
import signal
import sys
import time
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import shmvec
from tests.envs.dialect_envs import DmWalk, Gym21, Modern
from tests.interrupts import Interrupter
from tests.support import assert_same
from tests.vector.embodied_envs import Corridor, Wrapped


def corridors(count, **kwargs):
    return [lambda index=index: Wrapped(Corridor(index, **kwargs)) for index in range(count)]


def recording(driver):
    log = []
    driver.on_step(lambda transition, env, **kwargs: log.append(transition))
    return log


def column(log, key):
    return [transition[key].item() for transition in log]


def policy(carry, obs, **kwargs):
    assert not any(key.startswith("log/") for key in obs)
    carry = (carry or 0) + 1
    level = obs["image"][:, 0, 0, :2].astype(np.float32)
    return carry, {"move": level + carry, "button": np.full(len(level), 3, np.int32)}, {"value": level[:, 0]}


def serial_run(fns, rounds):
    envs, carry, transitions = [make() for make in fns], None, []
    actions = [{"move": np.zeros(2, np.float32), "button": np.int32(0), "reset": True} for _ in envs]
    for _ in range(rounds):
        results = [env.step(action) for env, action in zip(envs, actions, strict=True)]
        batch = {key: np.array([result[key] for result in results]) for key in results[0]}
        carry, chosen, outputs = policy(carry, {key: x for key, x in batch.items() if key[:4] != "log/"})
        for index, last in enumerate(batch["is_last"]):
            action = {key: x[index] * x.dtype.type(not last) for key, x in chosen.items()}
            transitions.append({key: x[index] for key, x in (batch | outputs).items()} | action)
            actions[index] = action | {"reset": last}
    return transitions


@pytest.mark.parametrize("parallel", [True, False])
def test_kept_transitions_match_a_serial_run(parallel):
    with shmvec.Driver(corridors(5), parallel, options={"num_workers": 2}) as driver:
        assert (driver.length, len(driver.worker_pids)) == (5, 2 * parallel)
        assert repr(driver.act_space) == repr(Corridor().act_space)
        log = recording(driver)
        driver(policy, steps=5 * 13)
        driver(policy, steps=5 * 27)
    assert_same(log, serial_run(corridors(5), 40))


def test_the_flags_and_actions_of_two_episodes():
    with shmvec.Driver(corridors(1), False) as driver:
        log = recording(driver)
        driver(policy, episodes=2)
    assert column(log, "is_first") == [True, False, False] * 2
    assert column(log, "is_last") == [False, False, True] * 2
    assert column(log, "button") == [3, 3, 0] * 2
    assert column(log, "reward") == [0, 3, 3] * 2
    assert "reset" not in log[0]


@pytest.mark.parametrize(
    ("counts", "rounds"),
    [
        ({}, 0),
        ({"steps": 3}, 2),
        ({"episodes": 2}, 4),
        ({"steps": 1, "episodes": 1}, 3),
        ({"steps": 9, "episodes": 1}, 5),
    ],
)
def test_a_call_runs_until_both_counts_are_reached(counts, rounds):
    with shmvec.Driver(corridors(2), False) as driver:
        driver.reset(lambda length: 100 * length)
        driver(policy, **counts)
        assert driver.carry == 200 + rounds


def test_reset_begins_new_episodes():
    with shmvec.Driver(corridors(1), False) as driver:
        log = recording(driver)
        driver(policy, steps=2)
        driver.reset()
        assert driver.carry is None
        driver(policy, steps=1)
    assert column(log, "is_first") == [True, False, True]
    assert log[-1]["echo"].tolist() == [0, 0]


def test_keywords_reach_the_policy_and_callbacks_run_in_order():
    calls = []
    with shmvec.Driver(corridors(2), False, mode="eval") as driver:
        for name in "ab":
            driver.on_step(lambda _, env, mode, name=name: calls.append(f"{name}{env} {mode}"))
        driver(lambda carry, obs, mode: calls.append(mode) or policy(carry, obs), steps=1)
    assert calls == ["eval", "a0 eval", "b0 eval", "a1 eval", "b1 eval"]


def test_envs_get_exactly_the_keys_that_the_policy_returned():
    actions = {"move": np.ones((2, 2)), "bonus": np.array([10, 20]), "reset": np.ones(2, bool)}
    with shmvec.Driver(corridors(2), options={"num_workers": 1, "start_method": "fork"}) as driver:
        log = recording(driver)
        driver(lambda carry, obs: (carry, actions, {}), steps=4)
        driver(policy, steps=4)
    assert column(log, "text")[1::2] == ["button,move", "bonus,move!", "bonus,move!!", "button,move!!!"]
    assert column(log, "reward")[2:4] == [9, 19]
    assert "reset" not in log[0]


def test_a_policy_may_reuse_its_arrays_and_nest_its_outputs():
    move, hidden = np.zeros((1, 2), np.float32), np.zeros((1, 3))

    def reusing(carry, obs):
        move[:], hidden[:] = (np.nan if obs["is_last"] else move + 1), hidden + 1
        return carry, {"move": move}, {"state": {"layers": (hidden, -hidden)}}

    with shmvec.Driver(corridors(1), False) as driver:
        log = recording(driver)
        driver(reusing, steps=3)
    assert [transition["move"][0] for transition in log] == [1, 2, 0]
    assert_same(log[1]["state"], {"layers": (np.full(3, 2.0), np.full(3, -2.0))})


def test_logs_may_come_and_go_and_other_keys_reach_the_policy():
    def extras(env):
        return {"unlisted": env.t, "log/path": [1] * (env.index + 1)} | (
            {"log/won": True} if env.index else {}
        )

    with shmvec.Driver(corridors(2, extras=extras), False) as driver:
        log = recording(driver)
        driver(lambda carry, obs: (*policy(carry, obs)[:2], {"seen": obs["unlisted"]}), steps=4)
    assert column(log, "seen") == [0, 0, 1, 1]
    assert [transition.get("log/won") for transition in log] == [None, True] * 2
    assert [transition["log/path"].tolist() for transition in log] == [[1], [1, 1]] * 2


def test_an_observation_key_of_only_some_envs_is_an_error():
    fns = corridors(2, extras=lambda env: {} if env.index else {"unlisted": 1})
    with shmvec.Driver(fns, False) as driver, pytest.raises(shmvec.ShmvecError, match=r"env 1.*'unlisted'"):
        driver(policy, steps=1)


@pytest.mark.parametrize(
    ("actions", "outputs", "message"),
    [
        ({"move": np.zeros((2, 2))}, {"move": np.zeros(2)}, r"\['move'\] as both action and output"),
        ({"move": np.zeros((2, 3))}, {}, r"'move' has shape \(2, 3\), but must have \(2, 2\)"),
        ({"bonus": np.zeros(3)}, {}, r"'bonus' has shape \(3,\), but must have \(2,\)"),
        ({}, {"state": {"h": 1.0}}, "'state/h' has shape"),
    ],
)
def test_a_bad_answer_of_the_policy_loses_no_transition(actions, outputs, message):
    with shmvec.Driver(corridors(2), False) as driver:
        log = recording(driver)
        driver(policy, steps=2)
        with pytest.raises(ValueError, match=message):
            driver(lambda carry, obs: (99, actions, outputs), steps=1)
        driver(policy, steps=6)
    assert_same(log, serial_run(corridors(2), 4))


def test_an_interrupted_callback_costs_the_others_no_transition():
    def interrupt(transition, env):
        if (env, transition["log/t"]) == (1, 1):
            raise KeyboardInterrupt

    with shmvec.Driver(corridors(3), False) as driver:
        driver.on_step(interrupt)
        log = recording(driver)
        with pytest.raises(KeyboardInterrupt):
            driver(policy, steps=np.inf)
        driver(policy, steps=6)
    assert_same(log, serial_run(corridors(3), 4))


def test_an_interrupted_step_leaves_no_gap_inside_an_episode():
    def interrupt_once(env):
        if env.t == 2 and not hasattr(env, "interrupted"):
            env.interrupted = os.kill(os.getppid(), signal.SIGINT)
            time.sleep(0.3)
        return {}

    with shmvec.Driver([partial(Corridor, 5, interrupt_once)], options={"start_method": "fork"}) as driver:
        log = recording(driver)
        with pytest.raises(KeyboardInterrupt):
            driver(policy, steps=np.inf)
        driver(policy, steps=3)
    assert column(log, "log/t") == [0, 1, 0, 1, 2]


def test_a_restarted_env_begins_a_new_episode():
    with shmvec.Driver([partial(Corridor, 5)], options={"max_restarts": 1, "start_method": "fork"}) as driver:
        log = recording(driver)
        driver(policy, steps=2)
        os.kill(driver.worker_pids[0], signal.SIGKILL)
        driver(policy, steps=2)
    assert column(log, "log/t") == [0, 1, 0, 1]
    assert column(log, "is_first") == [True, False] * 2
    assert len({frozenset(transition) for transition in log}) == 1


def test_an_env_that_lacks_something_is_told_what():
    with pytest.raises(TypeError, match="lacks act_space, step"):
        shmvec.Driver([lambda: SimpleNamespace(obs_space={})], False)
    with pytest.raises(TypeError, match="obs_space lacks is_first, is_last, is_terminal"):
        shmvec.Driver([lambda: SimpleNamespace(obs_space={"reward": 0}, act_space={}, step=print)], False)
    with pytest.raises(TypeError, match="use Driver"):
        shmvec.Pool(corridors(1), num_workers=0)


@pytest.mark.parametrize("make", [Modern, Gym21, DmWalk])
def test_other_dialects_run_under_it(make):
    with shmvec.Driver([make], False) as driver:
        log = recording(driver)
        driver(lambda carry, obs: (carry, {"action": np.full((1, 2), 0.1)}, {}), episodes=12)
    env, ended = Modern(), True
    for transition in log:
        step = (env.reset()[0], 0, False, False) if ended else env.step(np.full(2, 0.1))
        expected = {"observation": step[0], "reward": np.float32(step[1]), "is_first": np.bool_(ended)}
        ended = step[2] or step[3]
        expected |= {"is_last": np.bool_(ended), "is_terminal": np.bool_(step[2])}
        assert_same(transition, expected | {"action": np.full(2, 0.0 if ended else 0.1)})
    assert 0 < sum(column(log, "is_terminal")) < 12


class Nested(gym.Env):
    observation_space = spaces.Dict(
        arm=spaces.Dict(joint=spaces.Discrete(9)), pixels=spaces.Box(0, 255, (2,), np.uint8)
    )
    action_space = spaces.Tuple([spaces.MultiDiscrete([4, 5]), spaces.Box(-1, 1, (1,))])

    def reset(self, *, seed=None, options=None):
        return {"arm": {"joint": 0}, "pixels": np.zeros(2, np.uint8)}, {}

    def step(self, action):
        return {"arm": {"joint": sum(action[0])}, "pixels": [1, 2]}, action[1], 0, 0, {"log/x": 1, "y": 2}


def test_nested_spaces_are_flattened():
    with shmvec.Driver([Nested], False) as driver:
        assert driver.act_space["action/0"].classes.tolist() == [4, 5]
        assert driver.obs_space["arm/joint"].classes == 9
        log = recording(driver)
        driver(lambda carry, obs: (carry, {"action/0": [[3, 4]], "action/1": [[0.5]]}, {}), steps=2)
    assert (log[1]["arm/joint"], log[1]["reward"], log[1]["log/x"], "y" in log[1]) == (7, 0.5, 1, False)
    assert all(log[1][key] in space for key, space in driver.obs_space.items())


def test_gymnasium_envs_need_no_elements(monkeypatch):
    monkeypatch.setitem(sys.modules, "elements", None)
    with shmvec.Driver([partial(gym.make, "CartPole-v1")], False) as driver:
        assert driver.act_space["action"] == (np.int32, (), 0, 2)


def test_a_key_that_a_transition_already_has_is_refused():
    clashing = type("Clashing", (Modern,), {"observation_space": spaces.Dict(reward=spaces.Discrete(2))})
    with pytest.raises(ValueError, match=r"keys \['reward'\] twice"):
        shmvec.Driver([clashing], False)


def test_a_gym_env_may_have_a_dict_called_obs_space():
    with shmvec.Driver([type("Namesake", (Gym21,), {"obs_space": {"arm": None}})], False) as driver:
        assert driver.obs_space["observation"].shape == (3,)


def test_a_log_may_be_ragged_in_itself():
    with shmvec.Driver(corridors(2, extras=lambda env: {"log/contacts": [[1], [2, 3]]}), False) as driver:
        log = recording(driver)
        driver(policy, steps=2)
    assert [transition["log/contacts"] for transition in log] == [[[1], [2, 3]]] * 2


def test_an_interrupt_at_any_place_in_the_driver_leaves_no_gap_inside_an_episode():
    interrupter, places = Interrupter("vector/driver.py"), 0
    with shmvec.Driver([partial(Corridor, 5)], False) as driver:
        log = recording(driver)
        while interrupter.run(lambda: driver(policy, steps=2)):
            places += 1
            driver(policy, steps=2)
    steps = zip(column(log, "log/t"), column(log, "log/t")[1:], column(log, "is_first")[1:], strict=False)
    assert places > 20 and all(first or after == before + 1 for before, after, first in steps)
