"""The workloads, and the benchmarks that judge shmvec alone. No test here depends on a speed."""

import json
import re
import time
from functools import partial

import numpy as np
import pytest

from benchmarks import footprint, profile, scale, targets, tuning
from benchmarks.workloads import WORKLOADS, Synthetic
from shmvec.bench.lineup import Outcome
from shmvec.bench.measure import Results, Slice, Spread


@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("null", (4,), np.float32),
        ("image", (4, 84, 84), np.uint8),
        ("cartpole", (4,), np.float32),
        ("cheetah", (17,), np.float64),
        ("pong", (210, 160, 3), np.uint8),
        ("straggler", (4,), np.float32),
    ],
)
def test_workloads(name, shape, dtype):
    with WORKLOADS[name].make() as env:
        env.reset(seed=0)
        obs = env.step(env.action_space.sample())[0]
    assert (obs.shape, obs.dtype) == (shape, dtype)


def test_null_ends_after_200_steps():
    env = WORKLOADS["null"].make()
    for _ in range(2):
        env.reset()
        assert [env.step(0)[2] for _ in range(200)] == [False] * 199 + [True]


def test_the_median_run_is_judged():
    def run(*ratios):
        return Outcome(Results({"shmvec": [Slice(r, 1) for r in ratios], "async": [Slice(1, 1)] * 3}), {}, {})

    row = targets.judge("cartpole", "times AsyncVectorEnv", [run(9, 9, 50), run(11, 11, 50), run(13, 13, 50)])
    assert (row["median"], row["runs"]) == (11, [9, 11, 13])
    assert row["targets"] == {"floor": {"target": 10, "met": True}, "goal": {"target": 12, "met": False}}


def test_a_missed_target_is_shown_and_fails_the_command(monkeypatch, capsys):
    monkeypatch.setitem(targets.GOALS, "null", {"sync": 1e9})
    quick = ["--runs", "1", "--rounds", "1", "--slice", "0.01"]
    assert targets.main(["null", "--against", "sync", "--json", *quick]) == 1
    assert "1e+09 MISSED" in targets.tables(json.loads(capsys.readouterr().out))


def test_tune_is_judged_against_the_fastest_of_the_final():
    assert tuning.judge({"a": [8, 16, 9], "b": [10, 20, 5], "c": [1, 1, 99]}, "a") == (
        "b",
        Spread(0.8, 0.8, 1.3),
    )
    assert tuning.judge({"a": [8], "b": [7]}, "a") == ("a", Spread(1, 1, 1))


def test_a_slow_tune_fails_the_command(monkeypatch, capsys):
    poor = {"best": {"num_envs": 1, "num_workers": 0, "batch_size": 1}, "max_envs": 1, "tried": [{}]}
    monkeypatch.setattr(tuning, "tune", lambda env, options: (poor, 61))
    assert tuning.main(["sleeper", "--rounds", "1", "--slice", "0.001"]) == 1
    assert "1 of 2" in (out := capsys.readouterr().out) and "61 MISSED" in out


def test_growth_sees_a_leak():
    class Leaky(Synthetic):
        kept = []

        def step(self, action):
            self.kept.append(b"x" * (10_000 + self.steps))
            return super().step(action)

    assert footprint.growth([Leaky], 1000) > 5


def test_the_parts_of_a_profile_add_up_and_the_envs_time_is_the_workers():
    with profile.profiled([partial(Synthetic, stall=0.01, stall_chance=1)] * 2, start_method="fork") as envs:
        start = time.perf_counter_ns()
        (parts,) = envs.parts(0)
        assert min(parts) > 0 and parts[2] > 1e7 and sum(parts) < time.perf_counter_ns() - start


def test_the_profile_has_a_row_for_each_part_and_remedy(capsys):
    profile.main(["null", "--rounds", "1", "--slice", "0.001"])
    rows = dict(re.findall(r"^\| (.*?) +\| ([\d.,]+) +\|$", capsys.readouterr().out, re.MULTILINE))
    assert list(rows) == [*profile.PARTS, "Percent outside the worker", *profile.REMEDIES]


def test_the_fit_recovers_known_costs():
    def point(workers, envs):
        return scale.Point(workers, envs, 0, Spread.of([20 + 3 * workers]), Spread.of([0.01 * envs]))

    by_envs = [point(2, 64), point(2, 4096), point(2, 65_536)]
    assert scale.fit(by_envs) is None
    assert scale.fit([*by_envs, point(32, 256)]) == pytest.approx([20, 3, 0.01])


def test_scale_runs_and_labels_its_estimate(capsys):
    scale.main(["--workers", "3", "--envs", "8", "64", "--seconds", "0.01"])
    assert "An estimate from it, not a measurement" in capsys.readouterr().out
