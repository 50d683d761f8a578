"""Every command takes every kind of env. These envs raise at an illegal action."""

import json

import numpy as np
import pytest
from gymnasium import spaces

from shmvec.bench.masks import legal
from shmvec.cli.main import main

pytestmark = pytest.mark.usefixtures("forked_hosts")

ENVS = "tests.cli.masked_envs"
KINDS = {
    "InInfo": "gymnasium",
    "InObservation": "gymnasium",
    "ByMethod": "gymnasium",
    "batch": "gymnasium",
    "Pair": "pettingzoo",
    "Embodied": "embodied",
    "game": "turn-based",
}


@pytest.fixture
def run(capfd):
    def run(command, env, options):
        status = main([command, f"{ENVS}:{env}", "--json", *options.split()])
        out, err = capfd.readouterr()
        assert status == 0, out + err
        data = json.loads(out)
        assert (data["kind"], data["action_mask"]) == (KINDS[env], True)
        return data

    return run


@pytest.mark.parametrize("env", KINDS)
def test_check(run, env):
    data = run("check", env, "--steps 30")
    assert (data["errors"], data["steps"]) == (0, 30)


@pytest.mark.parametrize("env", ["InInfo", "batch", "Pair", "Embodied", "game"])
def test_bench(run, env):
    data = run("bench", env, "--num-envs 2 --workers 0 --seconds 0.1 --no-sb3 --profile")
    assert data["absent"] == {}
    assert {"shmvec", "sync", "async", "lockstep_ceiling", "free_ceiling"} <= set(data["contenders"])


@pytest.mark.parametrize(
    ("env", "options", "name", "cls"),
    [
        ("Pair", "", "envs", "MultiAgentVecEnv"),
        ("Embodied", "", "driver", "Driver"),
        ("Pair", "--horizon 4", "collector", "RolloutCollector"),
        ("game", "--horizon 4", "collector", "RolloutCollector"),
    ],
)
def test_tune_prints_the_class_for_the_kind(run, env, options, name, cls):
    data = run("tune", env, f"--num-envs 1 --seconds 0.1 {options}")
    exec(data["best"]["code"], scope := {})
    with scope[name] as made:
        assert type(made).__name__ == cls


@pytest.mark.parametrize(
    ("space", "action", "mask", "expected"),
    [
        (spaces.Discrete(3), 2, [1, 0, 1], 2),
        (spaces.Discrete(3, start=-1), -1, np.array([0.0, 0.0, 1.0]), 1),
        (spaces.Discrete(4), 0, np.array([[0, 0], [1, 0]]), 2),
        (spaces.Discrete(3), 1, [0, 0, 0], 1),
        (spaces.Discrete(3), 1, [1, 0], 1),
        (spaces.Discrete(3), 1, 0, 1),
        (spaces.MultiDiscrete([2, 3]), np.array([0, 0]), np.array([1, 1, 0, 0, 1]), [0, 2]),
        (spaces.MultiDiscrete([2, 3]), np.array([0, 0]), ([0, 1], [0, 1, 0]), [1, 1]),
        (
            spaces.Dict(a=spaces.Discrete(2), b=spaces.Discrete(2)),
            {"a": 0, "b": 0},
            {"b": [0, 1]},
            {"a": 0, "b": 1},
        ),
        (spaces.Tuple([spaces.Discrete(2)] * 2), (0, 0), ([0, 1], None), (1, 0)),
    ],
)
def test_an_action_is_kept_if_it_is_legal_or_the_mask_says_nothing(space, action, mask, expected):
    np.testing.assert_equal(legal(space, action, mask), expected)
