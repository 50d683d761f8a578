"""The pipe-based baselines do the same work as the fronts that they are measured against."""

import contextlib

import numpy as np

import shmvec
from benchmarks import fronts
from tests.support import assert_same


def test_the_drivers_give_the_same_transitions():
    def transitions(driver):
        kept = []
        with contextlib.closing(driver):
            driver.on_step(lambda transition, env: kept.append(transition))
            driver(lambda carry, obs: (carry, {"action": np.ones((2, 6), np.float32)}, {}), steps=410)
        return kept

    fns = [fronts.Camera] * 2
    assert_same(transitions(fronts.PipeDriver(fns)), transitions(shmvec.Driver(fns, False)))


def test_the_plain_classes_give_the_same_steps():
    def steps(envs):
        with contextlib.closing(envs):
            return envs.reset(), *map(envs.step, np.random.default_rng(0).normal(size=(205, 3, 12)))

    fns = [fronts.PointMass] * 3
    assert_same(steps(fronts.PipePlain(fns, 2)), steps(shmvec.PlainVecEnv(fns, num_workers=0)))


def test_the_exit_status_follows_the_verdicts(capsys):
    status = fronts.main(["--rounds", "1", "--slice", "0.01"])
    rows = capsys.readouterr().out.splitlines()[-2:]
    assert [row.split()[1] for row in rows] == ["Driver", "PlainVecEnv"]
    assert status == any("MISSED" in row for row in rows)
