import contextlib
import itertools
import os
import signal
import sys

import numpy as np
import pytest

from shmvec import Normalizer, RolloutCollector, ShmvecError, UsageError, WorkerDiedError
from tests.episodes.episode_envs import FORK
from tests.rollouts.rollout_reference import Serial, Walk, assert_rollout, fields, policy
from tests.support import counters

FNS = [Walk] * 4


def test_without_restarts_a_death_is_an_error_and_earlier_rollouts_stay_valid():
    with RolloutCollector(FNS, 5, seed=0, groups=2, num_workers=1, **FORK) as collector:
        rollout = collector.collect(policy)
        os.kill(collector.worker_pids[0], signal.SIGKILL)
        with pytest.raises(WorkerDiedError):
            collector.collect(policy)
        with pytest.raises(UsageError, match="can only be closed"):
            collector.collect(policy)
    assert_rollout(rollout, Serial(FNS, 5, seed=0).collect())


def ctrl_c(actions, extras):
    signal.raise_signal(signal.SIGINT)


BLUNDERS = [
    (lambda actions, extras: 1 / 0, ZeroDivisionError, "division"),
    (ctrl_c, KeyboardInterrupt, None),
    (lambda actions, extras: None, TypeError, "action must be a batch"),
    (lambda actions, extras: (actions[1:], extras), ValueError, "envs are to step"),
    (lambda actions, extras: (actions[:, None], extras), ValueError, "action has shape"),
    (lambda actions, extras: (actions, extras["value"]), TypeError, "put that in a dict"),
    (lambda actions, extras: (actions, {"value": 1.0}), ValueError, r"extra 'value' has shape \(\)"),
    (lambda actions, extras: (actions, {"value": extras["value"][:, :1]}), ValueError, "alike at every step"),
    (lambda actions, extras: actions, ValueError, r"the extras \[\], but \['value'\] earlier"),
]


@pytest.mark.parametrize("groups", [1, 2])
def test_a_policy_that_fails_loses_no_step(groups):
    def failing_at(call, blunder):
        calls = itertools.count()
        return lambda obs: blunder(*policy(obs)) if next(calls) == call else policy(obs)

    serial = Serial(FNS, 6, seed=0)
    with RolloutCollector(FNS, 6, seed=0, groups=groups, num_workers=2, **FORK) as collector:
        for index, (blunder, error, message) in enumerate(BLUNDERS):
            with pytest.raises(error, match=message):
                collector.collect(failing_at(index % 6, blunder))
            assert_rollout(collector.collect(policy), serial.collect())
        with pytest.raises(ZeroDivisionError):
            collector.collect(failing_at(3, BLUNDERS[0][0]))
        collector.reset(seed=9)
        assert_rollout(collector.collect(policy), Serial(FNS, 6, seed=9).collect())


@contextlib.contextmanager
def interrupt_at(line, folders):
    """Raise KeyboardInterrupt before line number `line` of what is run in these folders of shmvec."""
    lines = itertools.count()

    def trace(frame, event, arg):
        if not any(f"shmvec/{folder}" in frame.f_code.co_filename for folder in folders):
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


def test_an_interrupt_at_any_line_changes_neither_rollouts_nor_statistics():
    def make(num_workers):
        return RolloutCollector(FNS, 2, seed=1, groups=2, normalizer=Normalizer(), num_workers=num_workers)

    files = [
        "rollouts/builder",
        "rollouts/loop",
        "rollouts/outputs",
        "rollouts/rings",
        "rollouts/scaling",
        "rollouts/schedules",
        "workers/group",
        "workers/link",
    ]
    with make(0) as calm, make(1) as troubled:
        for line in itertools.count():
            if line % 7 == 0:
                calm.reset(seed=line)
                troubled.reset(seed=line)
            want, before = fields(calm.collect(policy)), troubled.stats()["steps"]
            try:
                with interrupt_at(line, files):
                    rollout, interrupted = troubled.collect(policy), False
            except KeyboardInterrupt:
                rollout, interrupted = troubled.collect(policy), True
            assert troubled.stats()["steps"] == before + 2 * 4
            assert_rollout(rollout, want)
            assert troubled.normalizer.state_dict() == calm.normalizer.state_dict()
            if not interrupted:
                break
    assert line > 500


@pytest.mark.parametrize("reset", [False, True])
def test_an_interrupt_as_collect_returns_keeps_the_rollout_until_a_reset(reset):
    def interrupt(frame, event, function):
        """A handler can run after any built-in. The last one in a call is the release of the lock."""
        if event == "c_return" and function.__name__ == "release" and troubled.stats()["steps"] == 2 * 4:
            raise KeyboardInterrupt

    with (
        RolloutCollector(FNS, 2, seed=1, num_workers=0) as calm,
        RolloutCollector(FNS, 2, seed=1, num_workers=0) as troubled,
    ):
        sys.setprofile(interrupt)
        try:
            with pytest.raises(KeyboardInterrupt):
                troubled.collect(policy)
        finally:
            sys.setprofile(None)
        if reset:
            calm.collect(policy)
            calm.reset(seed=2)
            troubled.reset(seed=2)
        for _ in range(2):
            assert_rollout(troubled.collect(policy), fields(calm.collect(policy)))


def test_an_interrupt_inside_an_env_in_this_process_needs_a_reset():
    def interrupt(env):
        if (env.index, env.episode, env.t) == (1, 0, 2):
            raise KeyboardInterrupt

    def zeros(obs):
        return np.zeros(2, int)

    with RolloutCollector(counters(2, on_step=interrupt), 3, num_workers=0) as collector:
        with pytest.raises(KeyboardInterrupt):
            collector.collect(zeros)
        for _ in range(2):
            with pytest.raises(ShmvecError, match="reset the envs"):
                collector.collect(zeros)
        collector.reset()
        assert collector.collect(zeros).obs[:, :, 2].T.tolist() == [[0, 1, 2]] * 2
