import dataclasses
import functools
import os
import signal

import numpy as np
import pytest

import shmvec
from tests.snapshots.pool_envs import game, policy, walk
from tests.support import assert_same


def everything(rollout):
    names = [field.name for field in dataclasses.fields(rollout) if not field.name.startswith("_")]
    return {name: getattr(rollout, name) for name in names} | {"episode_infos": rollout.episode_infos}


@pytest.mark.parametrize("in_workers", [False, True])
@pytest.mark.parametrize("rollouts", [0, 2])
def test_a_new_collector_gives_the_same_rollouts(rollouts, in_workers):
    def make(**options):
        normalizer = shmvec.Normalizer()
        settings = {"context": True, "frame_stack": 3, "info_keys": ["text"], "normalizer": normalizer}
        return shmvec.RolloutCollector([walk] * 3, 7, **settings, **options)

    with make(num_workers=0, seed=0) as first, make(num_workers=2 if rollouts else 0, seed=1) as second:
        for _ in range(rollouts):
            first.collect(policy)
        second.collect(policy)
        normalizer = second.normalizer
        second.load_state_dict(first.state_dict())
        for _ in range(4):
            got, want = (each.collect(policy, in_workers=in_workers) for each in (second, first))
            assert_same(everything(got), everything(want))
            assert_same(
                got.stacked(np.zeros(3, int), np.arange(3)), want.stacked(np.zeros(3, int), np.arange(3))
            )
        assert normalizer.state_dict() == first.normalizer.state_dict()


def test_multi_agent_rollouts_go_on():
    def act(obs):
        return {"agent_0": (obs["agents"]["agent_0"][:, 2] * 100).astype(int) % 5}

    with shmvec.RolloutCollector([game] * 2, 7, num_workers=0, seed=0) as collector:
        collector.collect(act)
        state, expected = collector.state_dict(), collector.collect(act)
        collector.load_state_dict(state)
        assert_same(everything(collector.collect(act)), everything(expected))


def test_an_unfinished_rollout_is_not_saved_and_is_dropped_by_loading():
    def failing(obs, ctx):
        if not ctx.is_first.all():
            raise KeyboardInterrupt
        return policy(obs, ctx)

    with shmvec.RolloutCollector([walk] * 2, 7, context=True, num_workers=1, seed=0) as collector:
        with pytest.raises(ZeroDivisionError):
            collector.collect(lambda obs, ctx: 1 / 0)
        state = collector.state_dict()  # No step was taken.
        future = collector.collect_async(policy)
        collector.load_state_dict(state)
        with pytest.raises(KeyboardInterrupt):
            collector.collect(failing)
        for refused in collector.state_dict, collector.recycle_workers:
            with pytest.raises(shmvec.UsageError, match="call collect to finish the rollout"):
                refused()
        collector.load_state_dict(state)
        assert_same(everything(collector.collect(policy)), everything(future.result()))


def test_a_state_that_lacks_what_the_collector_needs_is_refused():
    make = functools.partial(shmvec.RolloutCollector, [walk], 7, context=True, num_workers=0, seed=0)
    with shmvec.Pool([walk], num_workers=0) as pool, make(frame_stack=2) as stacking, make() as plain:
        bad = {"not a RolloutCollector's": pool, "frame_stack=2": stacking, "without a normaliser": plain}
        with make(normalizer=shmvec.Normalizer()) as collector, make(normalizer=shmvec.Normalizer()) as same:
            for message, other in bad.items():
                assert_same(everything(collector.collect(policy)), everything(same.collect(policy)))
                with pytest.raises(shmvec.UsageError, match=message):
                    collector.load_state_dict(other.state_dict())
            plain.load_state_dict(collector.state_dict())
            assert_same(everything(plain.collect(policy)), everything(same.collect(policy)))


def test_a_restart_that_saving_brings_about_is_reported_after_loading():
    make = functools.partial(shmvec.RolloutCollector, [walk], 2, context=True)
    with make(num_workers=1, max_restarts=1) as first, make(num_workers=0) as second:
        os.kill(first.worker_pids[0], signal.SIGKILL)
        second.load_state_dict(first.state_dict())
        assert second.collect(policy).restarted.tolist() == [[True], [False]]
