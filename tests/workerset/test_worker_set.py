"""Sets with remote workers on the local backend."""

import enum
import gc
import logging
import multiprocessing
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shmvec
from shmvec import EnvTimeoutError, Fragment, UsageError, WorkerDiedError, WorkerSet
from tests.interrupts import Interrupter
from tests.support import Counter, eventually, is_running, run_script
from tests.workerset.parts import (
    Constant,
    Flat,
    Noisy,
    assert_same_fragments,
    cartpole,
    clipped_pendulum,
    counter,
    lean,
)


def set_value(workers, value, policy_id=None):
    workers.local_worker().get_policy(policy_id).value[0] = value


def test_how_envs_are_split_over_1_2_or_3_workers_changes_nothing():
    def run(count):
        with WorkerSet(cartpole, lean, num_workers=count, envs_per_worker=6 // count, seed=3) as workers:
            return workers.sample() + workers.sample()

    first = run(1)
    assert len({fragment.obs.tobytes() for fragment in first}) == 12
    for count in 2, 3:
        assert_same_fragments(run(count), first, "worker_index", "vector_index")


def test_a_workers_draws_depend_neither_on_the_others_nor_on_its_processes():
    def run(count, processes):
        options = {"envs_per_worker": 3, "env_processes": processes, "batch_mode": "complete_episodes"}
        with WorkerSet(cartpole, Noisy, num_workers=count, fragment_length=30, **options) as workers:
            pids = workers.foreach_env(lambda env: os.getpid())[1]
            assert len(set(pids) - set(workers.worker_pids)) == processes
            return [workers.sample() for _ in range(2)][1]

    assert_same_fragments(run(1, 2), run(2, 0)[:3])


@pytest.mark.parametrize("count", [0, 1])
def test_envs_are_accelerated_unless_that_is_turned_off(count):
    def run(**options):
        options |= {"num_workers": count, "env_processes": 1}
        with WorkerSet(clipped_pendulum, lambda obs: 3 * obs[:, :1], **options) as workers:
            fragments = workers.sample()
        return fragments, workers.stats()["accelerated"]

    (fast, classes), (stock, none) = run(), run(accelerate=False)
    assert "ClipAction" in classes and none == []
    assert_same_fragments(fast, stock)


def test_the_members_of_a_set(tmp_path):
    def validate(env):
        with (tmp_path / "validated").open("a") as file:
            print(env.index, file=file)

    with WorkerSet(
        counter,
        {"a": Constant, "b": Constant()},
        num_workers=2,
        envs_per_worker=2,
        fragment_length=2,
        env_config={"level": 4},
        validate_env=validate,
        policy_mapping_fn=lambda agent: "a",
        policies_to_train=["b"],
        worker_environ=lambda index: {"WHO": f"w{index}"},
    ) as workers:
        one, two = workers.remote_workers()
        assert workers.foreach_worker(lambda w: os.getpid()) == [os.getpid(), *workers.worker_pids]
        assert workers.foreach_worker_with_index(lambda w, i: (i, os.getenv("WHO")))[1:] == [
            (1, "w1"),
            (2, "w2"),
        ]
        assert workers.foreach_policy(lambda policy, name: name) == ["a", "b"] * 3
        assert workers.foreach_trainable_policy(lambda policy, name: name) == ["b"] * 3
        assert workers.foreach_env(lambda env: type(env)) == [[], [Counter] * 2, [Counter] * 2]
        places = workers.foreach_env_with_context(
            lambda _, c: (c, c.worker_index, c.vector_index, c.num_workers)
        )
        assert places[2] == [({"level": 4}, 2, 0, 2), ({"level": 4}, 2, 1, 2)]

        set_value(workers, 5, "a"), set_value(workers, 6, "b")
        assert workers.sync_weights(["a"]) == 1
        assert workers.foreach_policy(lambda policy, _: policy.value[0]) == [5, 6, 5, 0, 5, 0]
        two.set_weights({"a": {"value": np.array([8])}}, version=77)
        with pytest.raises(ValueError, match="do not fit"):
            two.set_weights({"a": {"other": 1}})
        assert two.get_weights(["a"]) == {"a": {"value": 8}}
        tags = [(f.worker_index, f.actions[0], f.weights_version) for f in workers.sample()]
        assert tags == [(1, 5, 1), (1, 5, 1), (2, 8, 77), (2, 8, 77)]

        workers.reset([two])
        set_value(workers, 9, "a"), workers.sync_weights(), set_value(workers, 10, "a")
        (three,) = workers.add_workers(1)
        assert (three.worker_index, three.sample()[0].actions[0]) == (3, 9)
        workers.reset([three, one])
        tags = [(f.worker_index, f.actions[0], f.t[0]) for f in workers.sample()[::2]]
        assert tags == [(3, 9, 2), (1, 9, 2)]
        seeds = two.apply(lambda w: w.foreach_env(lambda env: env.seeds[0]))
        assert len(set(seeds).union(*workers.foreach_env(lambda env: env.seeds[0]))) == 6

        pid = two.pid
        two.stop()
        assert not is_running(pid)
        for wrong in [two], [one, one], [workers.local_worker()]:
            with pytest.raises(UsageError):
                workers.reset(wrong)
        workers.reset([])
        assert [(f.worker_index, f.actions[0]) for f in workers.sample()] == [(0, 10)] * 2
        assert [worker["weights_sent"] for worker in workers.stats()["workers"]] == [5, 6, 2]
    assert (tmp_path / "validated").read_text() == "10\n"


class Mode(enum.Enum):
    COLD, HOT = 0.0, 1.0


class Plain:
    scale = 1.0


class Tuned(Plain):
    scale = 2.0

    def __init__(self, observation_space, action_space):
        self.bias, self.rate, self.greedy, self.pid = np.random.randn(), 0.5, False, os.getpid()
        self.generator, self.mode = np.random.default_rng(0), Mode.COLD

    def __call__(self, obs):
        return self.generator.integers(1000, size=len(obs))


def test_plain_values_follow_the_local_policy_and_built_generators_differ():
    def read(name):
        return workers.foreach_policy(lambda policy, _: getattr(policy, name))

    with WorkerSet(counter, Tuned, num_workers=2, max_restarts=1) as workers:
        one, two = workers.sample()
        assert (one.actions != two.actions).mean() > 0.9
        local = workers.local_worker().get_policy()
        assert read("bias") == [local.bias] * 3
        workers.remote_workers()[0].apply(lambda worker: setattr(worker.get_policy(), "rate", 0.1))
        local.bias, local.greedy = np.float64(3), True
        workers.sync_weights()
        os.kill(workers.worker_pids[1], signal.SIGKILL)
        assert (read("bias"), read("greedy"), read("rate")) == ([3] * 3, [True] * 3, [0.5, 0.1, 0.5])
        assert read("pid") == [os.getpid(), *workers.worker_pids]
        local.greedy, local.rate, local.mode = False, None, Mode.HOT
        workers.sync_weights()
        assert (read("greedy"), read("rate")) == ([False] * 3, [None] * 3)
        classes = workers.foreach_policy(lambda policy, _: (Plain.scale, policy.scale, policy.mode))
        assert classes == [(1, 2, Mode.HOT)] * 3


def test_filters_are_merged_across_workers():
    with WorkerSet(
        counter, Constant, num_workers=2, observation_filter="mean_std", fragment_length=4
    ) as workers:
        first, second = workers.sample(), workers.sample()
        stats = workers.get_filters()["default"]["obs"]
        # What a function samples counts too, and it sees the merged filter.
        workers.finished_episodes()
        workers.foreach_worker(lambda worker: worker.worker_index and len(worker.sample()))
        assert workers.get_filters()["default"]["obs"]["count"] == 26
        assert (len(workers.finished_episodes()), workers.stats()["steps"]) == (4, 24)
        assert len({*workers.foreach_worker(lambda worker: tuple(worker.filter_obs(np.ones(4))))}) == 1
    assert stats["count"] == 18
    assert stats["mean"][[0, 2]] == pytest.approx([15, 1])
    assert stats["squares"][0] == pytest.approx(18 * 25)
    assert [f.obs[-1, 0] for f in first] == [0, 0]  # Each had seen only its own index.
    assert second[0].obs[-1, 0] < -0.5 < 0.5 < second[1].obs[-1, 0]


def test_first_ready_and_interrupts_lose_no_fragment(tmp_path):
    gate = tmp_path / "gate"

    def on_step(env):
        while env.index == 20 and not gate.exists():
            time.sleep(0.01)

    with WorkerSet(
        counter, Constant, num_workers=2, fragment_length=2, env_config={"on_step": on_step}
    ) as workers:
        fast = workers.sample(first_ready=True)
        set_value(workers, 4)
        workers.sync_weights()
        fast += workers.sample(first_ready=True)
        assert [(f.worker_index, f.weights_version) for f in fast] == [(1, 0), (1, 1)]
        usual = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
        pid, (one, _) = os.getpid(), workers.remote_workers()
        one.apply(lambda _: threading.Timer(0.3, os.kill, (pid, signal.SIGVTALRM)).start())
        with pytest.raises(KeyboardInterrupt):
            workers.sample()
        signal.signal(signal.SIGVTALRM, usual)
        gate.touch()
        third, slow = workers.sample()
        assert Fragment.concat([*fast, third]).t.tolist() == [0, 1, 2, 0, 1, 2]
        assert (slow.t.tolist(), slow.actions[0]) == ([0, 1], 4 * slow.weights_version)
        assert workers.sample()[1].weights_version == 1


def test_an_error_keeps_its_type_names_the_worker_and_costs_the_others_nothing(tmp_path):
    class Odd(Exception):
        pass

    def on_step(env):
        if env.index == 20 and not (tmp_path / "raised").exists():
            (tmp_path / "raised").touch()
            raise Odd("boom")

    with WorkerSet(
        counter, Constant, num_workers=2, fragment_length=2, env_config={"on_step": on_step}
    ) as workers:
        with pytest.raises(Odd, match="boom") as caught:
            workers.sample()
        assert caught.value.__notes__ == ["Raised by env 0, during step.", "Raised by worker 2."]
        assert "in on_step" in str(caught.value.__cause__)
        assert [f.t.tolist() for f in workers.sample()] == [[0, 1], [0, 1]]
        with pytest.raises(TypeError, match="pickle"):
            workers.remote_workers()[0].apply(lambda worker: (x for x in ()))

        one, two = workers.remote_workers()
        os.kill(two.pid, signal.SIGKILL)
        for _ in range(2):
            with pytest.raises(WorkerDiedError, match="worker 2 died with exit code -9"):
                workers.sample()
        workers.reset([one])
        assert workers.sample()[0].t.tolist() == [2, 0]


def test_dead_and_hung_workers_are_replaced_with_the_current_weights():
    def on_step(env):
        time.sleep(60 * getattr(env, "hang", 0))

    options = {
        "fragment_length": 2,
        "env_config": {"on_step": on_step},
        "max_restarts": 2,
        "step_timeout": 0.6,
    }
    with WorkerSet(counter, Constant, num_workers=1, **options) as workers:
        set_value(workers, 3), workers.sync_weights(), set_value(workers, 4)
        fragments = workers.sample()
        os.kill(workers.worker_pids[0], signal.SIGKILL)
        fragments += workers.sample()
        workers.foreach_env(lambda env: setattr(env, "hang", 1))
        fragments += workers.sample()
        assert [(f.t[0], f.actions[0], f.weights_version) for f in fragments] == [(0, 3, 1)] * 3
        assert len({f.episode_ids[0] for f in fragments}) == 3
        workers.foreach_env(lambda env: setattr(env, "hang", 1))
        with pytest.raises(
            EnvTimeoutError, match=r"(?s)worker 1 gave no answer within step_timeout=0\.6.*on_step"
        ):
            workers.sample()
        assert workers.stats()["restarts"] == 2


def test_a_call_that_kills_every_worker_is_given_up():
    with WorkerSet(counter, Constant, num_workers=1, max_restarts=100) as workers:
        with pytest.raises(WorkerDiedError, match="exit code 7"):
            workers.remote_workers()[0].apply(lambda worker: os._exit(7))
        assert workers.stats()["restarts"] == 3


def test_a_failed_start_leaves_nothing():
    with pytest.raises(ZeroDivisionError):
        WorkerSet(lambda context: Counter(1 // (context.worker_index - 2)), Constant, num_workers=2)
    with pytest.raises(TypeError, match="must be picklable"):
        WorkerSet(counter, Constant, num_workers=1, env_config={"x": (x for x in ())})


def test_workers_get_what_the_script_set_up(caplog, tmp_path):
    class Slow(Counter):
        def close(self):
            time.sleep(0.4)
            (tmp_path / str(self.index)).touch()

    def creator(context):
        logging.getLogger("robot").warning("built")
        far.send((shmvec.env_index(), os.environ["WHO"], hash("key"), data.sum()))
        data[0] += 1
        return Slow(shmvec.env_index())

    (near, far), data = multiprocessing.Pipe(), np.ones(100_000)
    options = {"worker_init": lambda index: os.environ.update(WHO=str(index)), "close_timeout": 1.5}
    with near, far, WorkerSet(creator, Constant, num_workers=2, envs_per_worker=5, **options):
        indices, who, hashes, sums = zip(*sorted(near.recv() for _ in range(10)), strict=True)
        assert caplog.messages == ["built"] * 10
    assert (indices, who) == (tuple(range(5, 15)), ("1",) * 5 + ("2",) * 5)
    assert (len(set(hashes)), sums[0], sums[5]) == (1, 100_000, 100_000)
    assert len(list(tmp_path.iterdir())) == 10


def test_workers_have_the_scripts_registrations_even_where_an_import_registers_too(tmp_path):
    (tmp_path / "my_envs.py").write_text(
        """
import gymnasium as gym

gym.register("Mine-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=7)

def creator(context):
    return gym.make("Mine-v0" if context.vector_index else "Scripts-v0")
"""
    )
    script = """
        import gymnasium as gym, numpy as np, my_envs, shmvec

        for name, steps in ("Scripts-v0", 4), ("Mine-v0", 5):
            gym.register(name, "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=steps)
        policy = lambda obs: np.zeros(len(obs), int)
        with shmvec.WorkerSet(my_envs.creator, policy, num_workers=1, envs_per_worker=2) as workers:
            print(workers.foreach_env(lambda env: env.spec.max_episode_steps)[1])
    """
    assert run_script(script, tmp_path) == "[4, 5]\n"


def test_threads_may_each_use_a_remote_worker():
    with WorkerSet(counter, Constant, num_workers=2, fragment_length=1) as workers:
        with ThreadPoolExecutor(4) as threads:
            handles = workers.remote_workers() * 2
            sampled = threads.map(lambda worker: [worker.sample()[0] for _ in range(30)], handles)
            for _ in range(10):
                workers.sync_weights()
        distinct = {(each.worker_index, each.obs.tobytes()) for own in sampled for each in own}
        assert len(distinct) == workers.stats()["steps"] == 120


def test_workers_can_be_added_after_a_failed_attempt():
    with WorkerSet(counter, Constant, num_workers=1, worker_init=lambda index: 1 / (index - 2)) as workers:
        with pytest.raises(ZeroDivisionError):
            workers.add_workers(2)
        workers.add_workers(1)
        assert [fragment.worker_index for fragment in workers.sample()] == [1, 4]


def test_a_result_that_cannot_be_loaded_fails_only_its_own_call():
    class Unloadable:
        def __reduce__(self):
            return divmod, (1, 0)

    with WorkerSet(counter, Constant, num_workers=3) as workers:
        with pytest.raises(ZeroDivisionError):
            workers.foreach_worker(lambda _: Unloadable())
        assert len(workers.sample()) == 3


def test_a_forked_child_stops_no_worker_and_a_failure_keeps_no_set_alive():
    workers = WorkerSet(counter, Constant, num_workers=2)
    if not (child := os.fork()):
        workers.remote_workers()[0].stop()
        os._exit(0)
    os.waitpid(child, 0)
    assert len(workers.sample()) == 2
    first, second = workers.worker_pids
    os.kill(second, signal.SIGKILL)
    with pytest.raises(WorkerDiedError):
        workers.sample()
    del workers
    gc.collect()
    assert not is_running(first)


def test_an_interrupt_anywhere_loses_no_sample_and_blocks_nothing():
    interrupter, got = Interrupter("workerset/remote", "workers/group.py", "workers/link.py"), []
    with WorkerSet(counter, Constant, num_workers=2, fragment_length=1) as workers:
        while interrupter.run(lambda: got.extend(workers.sample())):
            got.extend(workers.sample())
        assert len(interrupter.visited) > 100
        assert workers.stats()["steps"] == len(got)
    for index in 1, 2:
        steps = [fragment.t[0] for fragment in got if fragment.worker_index == index]
        assert steps == [step % 3 for step in range(len(got) // 2)]


def test_a_set_that_is_dropped_ends_its_workers():
    workers = WorkerSet(counter, Constant, num_workers=1, local_env=True)
    assert workers.foreach_env(lambda env: env.index) == [[0], [10]]
    (pid,) = workers.worker_pids
    del workers
    gc.collect()
    assert not is_running(pid)


def test_a_script_that_never_stops_its_set_exits_though_an_env_hangs(tmp_path):
    out = run_script(
        """
        import os, pathlib, time
        import shmvec
        from tests.support import Counter
        from shmvec.workers import supervisor
        supervisor.LEAVE_SECONDS = 1

        class Env(Counter):
            def close(self):
                pathlib.Path(f"closed {self.index}").touch()

        def creator(context):
            return Env(context.worker_index, on_step=lambda env: time.sleep(600 * (env.index - 1)))

        workers = shmvec.WorkerSet(creator, lambda obs: [0], num_workers=2)
        workers.sample(first_ready=True)
        if not (child := os.fork()):
            try:
                workers.sample()
            except shmvec.UsageError:
                sys.exit(7)
        assert os.waitpid(child, 0)[1] >> 8 == 7
        assert workers.remote_workers()[0].apply(lambda w: w.foreach_env(type)) == [Env]
        assert not {"ray", "minari", "numba"} & set(sys.modules)
        print(*workers.worker_pids)
        """,
        tmp_path,
    )
    assert eventually(lambda: not any(is_running(int(pid)) for pid in out.split()))
    assert [path.name for path in tmp_path.glob("closed*")] == ["closed 1"]


def test_copies_of_ready_made_policies_follow_a_sync_and_explore_differently():
    action, generator = 1, np.random.default_rng(0)
    policies = {
        "drawing": lambda obs: generator.integers(1000, size=len(obs)),
        "closure": lambda obs: [action] * len(obs),
        "views": Flat(),
    }
    with WorkerSet(counter, policies, num_workers=0, policy_mapping_fn=lambda _: "drawing") as workers:
        workers.add_workers(2)
        one, two = workers.sample()
        action = 2
        policies["views"].set_weights([1, 7, 1])
        workers.sync_weights()
        answers = workers.foreach_policy(lambda policy, _: policy([None])[0])
    assert (one.actions != two.actions).mean() > 0.9
    assert one.weights_version == 1
    assert (answers[1::3], answers[2::3]) == ([2] * 3, [7] * 3)
