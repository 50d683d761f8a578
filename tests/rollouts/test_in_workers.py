import os
import threading
import time
from functools import partial

import gymnasium as gym
import numpy as np
import pytest

from shmvec import CompiledEnv, RolloutCollector, ShmvecError, UsageError
from tests.episodes.episode_envs import FORK
from tests.rollouts.rollout_reference import Echo, Serial, Walk, assert_rollout, policy
from tests.support import assert_same, counters, run_script


def zeros(obs):
    return np.zeros(len(obs), int)


def test_a_script_trains_a_torch_network_while_the_workers_act_with_its_weights_at_the_call(tmp_path):
    source = """
        import os, gymnasium as gym, numpy as np, torch, shmvec

        net = torch.nn.Linear(4, 1)

        def policy(obs):
            value = net(torch.from_numpy(obs) * 0).numpy()[:, 0]  # Fails outside no_grad.
            noise = torch.rand(len(obs))
            return (noise > 0.5).long(), {"value": value, "noise": noise, "pid": [os.getpid()] * len(obs)}

        torch.nn.init.zeros_(net.bias)
        fns = [lambda: gym.make("CartPole-v1")] * 2
        with shmvec.RolloutCollector(fns, 50, seed=0, num_workers=2) as collector, torch.no_grad():
            noises = []
            for version in range(3):
                if version == 2:
                    collector.reset(seed=0)
                future = collector.collect_async(policy, in_workers=True)
                net.bias += 1
                extras = future.result().extras
                assert (extras["value"] == version).all()
                assert extras["pid"][0].tolist() == collector.worker_pids
                noises.append(extras["noise"])
        print(len(np.unique(noises[:2])), (noises[2] == noises[0]).all())
    """
    assert run_script(source, tmp_path) == "200 True\n"


def test_rollouts_in_the_workers_and_here_can_alternate():
    def noting(obs, ctx):
        notes.append(ctx.infos["note"].tolist())
        return policy(obs)

    serial, notes = Serial([Walk] * 3, 3, seed=0), []
    with RolloutCollector([Walk] * 3, 3, seed=0, num_workers=2, **FORK) as collector:
        for _ in range(3):
            assert_rollout(collector.collect(policy, in_workers=True), serial.collect())
            assert_rollout(collector.collect(noting, context=True), serial.collect())
            assert notes[-3:] == [[info["note"] for _, info in step] for step in serial.contexts[-3:]]


@pytest.mark.parametrize("in_workers", [False, True])
@pytest.mark.parametrize("step", [0, 2])
def test_an_unfinished_rollout_ends_where_it_began_unless_it_took_no_step(in_workers, step):
    def act(obs):
        return zeros(obs), {"pid": [os.getpid()], "ratio": [1 / int(obs[0, 2] != failing)]}

    with RolloutCollector(counters(1), 4, num_workers=1, **FORK) as collector:
        failing = step
        with pytest.raises(ZeroDivisionError):
            collector.collect(act, in_workers=in_workers)
        failing = None
        rollout = collector.collect(act, in_workers=not in_workers)
    assert rollout.obs[:, 0, 2].tolist() == [0, 1, 2, 3]
    assert ((rollout.extras["pid"] != os.getpid()) == (in_workers == bool(step))).all()


def test_compiled_envs_and_leaves_of_no_fixed_size():
    def grow(obs):
        return [text + "a" for text in obs[0]], {"n": obs[1]["n"] + 1}

    def lean(obs):
        return (obs[:, 2] > 0.02).astype(np.int64), {}

    with RolloutCollector([Echo] * 3, 3, num_workers=2, **FORK) as collector:
        rollout = collector.collect(grow, in_workers=True)
    assert rollout.obs[0].T.tolist() == [["", "a", ""]] * 3
    assert rollout.actions[0].T.tolist() == [["a", "aa", "a"]] * 3
    assert (rollout.final_obs[0].tolist(), rollout.next_obs[0].tolist()) == (["aa"] * 3, ["a"] * 3)
    fns = [CompiledEnv.builtin("shmvec/CartPole-v1", max_episode_steps=15)] * 3
    with RolloutCollector(fns, 20, seed=0, num_workers=0) as collector:
        assert_rollout(collector.collect(lean, in_workers=True), Serial(fns, 20, seed=0).collect(lean))


def test_a_policy_that_changes_itself_is_warned_of():
    def act(obs):
        hidden[:] += 1
        return zeros(obs)

    hidden = np.zeros(2)
    with (
        RolloutCollector(counters(2), 3, num_workers=0) as collector,
        pytest.warns(RuntimeWarning, match="changed its 'hidden' in the workers"),
    ):
        collector.collect(act, in_workers=True)
    assert_same(hidden, np.zeros(2))


def test_step_timeout_is_for_each_step_and_an_envs_error_names_it():
    def dawdle(env):
        time.sleep(0.1)
        assert (env.index, env.episode) != (1, 1), "the second episode"

    with RolloutCollector(
        counters(2, length=9, on_step=dawdle), 9, step_timeout=0.7, num_workers=2, **FORK
    ) as c:
        c.collect(zeros, in_workers=True)
        with pytest.raises(AssertionError, match="second episode") as raised:
            c.collect(zeros, in_workers=True)
    assert "Raised by env 1" in raised.value.__notes__[0]


def test_an_interrupt_inside_an_env_in_this_process_needs_a_reset():
    def interrupt(env):
        if (env.index, env.episode, env.t) == (1, 0, 2):
            raise KeyboardInterrupt

    with RolloutCollector(counters(2, on_step=interrupt), 3, num_workers=0) as collector:
        with pytest.raises(KeyboardInterrupt):
            collector.collect(zeros, in_workers=True)
        for in_workers in True, False:
            with pytest.raises(ShmvecError, match="reset the envs"):
                collector.collect(zeros, in_workers=in_workers)
        collector.reset()
        assert collector.collect(zeros, in_workers=True).obs[:, :, 2].T.tolist() == [[0, 1, 2]] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 2}, "leave out batch_size and groups"),
        ({"batch_size": 1}, "leave out batch_size and groups"),
        ({"device": "cpu"}, "cannot go with device"),
        ({}, "needs every env in a worker process"),
    ],
)
def test_what_cannot_work_is_refused(options, message):
    with RolloutCollector([partial(gym.make, "CartPole-v1")] * 2, 2, num_workers=0, **options) as collector:
        with pytest.raises(UsageError, match=message):
            collector.collect_async(zeros, in_workers=True)
        assert collector.collect(zeros).rewards.sum() == 4


def test_a_policy_that_cannot_be_pickled_is_refused():
    lock = threading.Lock()
    with (
        RolloutCollector(counters(1), 2, num_workers=0) as c,
        pytest.raises(TypeError, match="cannot be sent"),
    ):
        c.collect(partial(lambda lock, obs: zeros(obs), lock), in_workers=True)


def test_workers_of_unlike_speed_trade_cores_and_stay_unpinned():
    def dawdle(env):
        time.sleep(0.001 if env.index else 0.004)

    def spy(pid, cores, real=os.sched_setaffinity):
        pinned.extend([(pid, *cores)] if pid and len(cores) == 1 else [])
        real(pid, cores)

    allowed, pinned = os.sched_getaffinity(0), []
    first, second = sorted(allowed)[:2]
    with pytest.MonkeyPatch.context() as patch:
        os.sched_setaffinity(0, {first, second})
        try:
            with RolloutCollector(counters(2, length=200, on_step=dawdle), 100, num_workers=2, **FORK) as c:
                patch.setattr(os, "sched_setaffinity", spy)
                rollout = c.collect(zeros, in_workers=True)
                assert set(pinned[:2]) == set(zip(c.worker_pids, (second, first), strict=True))
                c.set_attr("cores", partial(os.sched_getaffinity, 0))
                assert list(c.call("cores")) == [{first, second}] * 2
        finally:
            os.sched_setaffinity(0, allowed)
    assert rollout.obs[:, :, 2].T.tolist() == [list(range(100))] * 2


def test_a_scripts_policy_finds_a_submodule_that_was_imported_after_its_first_rollout(tmp_path):
    source = """
        import xml, gymnasium as gym, shmvec

        def policy(obs):
            return [0], {"tag": [xml.dom.minidom.parseString("<a/>").firstChild.tagName if parses else ""]}

        with shmvec.RolloutCollector([lambda: gym.make("CartPole-v1")], 1, num_workers=1) as collector:
            parses = False
            collector.collect(policy, in_workers=True)
            import xml.dom.minidom
            parses = True
            print(collector.collect(policy, in_workers=True).extras["tag"].item())
    """
    assert run_script(source, tmp_path) == "a\n"


@pytest.mark.parametrize("in_workers", [False, True])
def test_an_answer_that_changes_its_form_is_widened_or_refused(in_workers):
    def act(later, obs):
        return later if obs[0, 2] == 2 else (zeros(obs), {"h": np.ones((3, 1, 4), np.int8)})

    def collect(actions, **extras):
        collector.reset()
        return collector.collect(partial(act, (actions, extras)), in_workers=in_workers)

    actions, h = np.zeros(3, int), np.ones((3, 1, 4), np.int8)
    with RolloutCollector(counters(3), 4, num_workers=0) as collector:
        assert collect(actions, h=h / 2).extras["h"][:, 0, 0, 0].tolist() == [1, 1, 0.5, 1]
        with pytest.raises(ValueError, match=r"\(1, 3, 4\).*state.transpose\(0, 1\)"):
            collect(actions, h=h.swapaxes(0, 1))
        with pytest.raises(ValueError, match="has 1 entries"):
            collect(actions[:1], h=h)
        for extras in {}, {"c": h}, {"h": h, "c": h}:
            with pytest.raises(ValueError, match="earlier in this rollout"):
                collect(actions, **extras)


def test_an_envs_own_info_named_restarted_loses_no_episode():
    class Boasting(gym.Wrapper):
        def step(self, action):
            return *self.env.step(action)[:4], {"restarted": True}

    fns = [lambda: Boasting(gym.make("CartPole-v1", max_episode_steps=2))]
    with RolloutCollector(fns, 4, num_workers=0) as collector:
        rollout = collector.collect(zeros, in_workers=True)
    assert not rollout.restarted.any() and rollout.episode_returns.tolist() == [2, 2]
