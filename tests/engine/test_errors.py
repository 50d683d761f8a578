"""Each way in which an env or a worker can fail, and what the caller is told."""

import ctypes
import multiprocessing
import os
import signal
import threading
import time
import traceback
from functools import partial

import gymnasium as gym
import pytest

import shmvec
from tests.support import Counter, counters, eventually, is_running, run_script

ZEROS = [0] * 4


def printed(caught):
    return "".join(traceback.format_exception(caught.value))


def failing(fault, *indices):
    """Four envs, of which those at `indices` call `fault` in their second step."""
    return counters(4, on_step=lambda env: fault() if env.index in indices and env.t == 2 else None)


def run_into(fns, **options):
    with shmvec.Pool(fns, **{"num_workers": 2, "start_method": "fork"} | options) as pool:
        pool.reset()
        pool.step(ZEROS)
        try:
            pool.step(ZEROS)
        except Exception:
            with pytest.raises(shmvec.UsageError, match="can only be closed"):
                pool.reset()
            raise


def throw(error):
    raise error


def stuck_here():
    ctypes.PyDLL(None).sleep(600)  # Holds the GIL.


@pytest.mark.parametrize("workers", [0, 2])
def test_an_exception_keeps_its_type_and_names_env_and_place(workers):
    with pytest.raises(KeyError, match="joint") as caught:
        run_into(failing(partial(throw, KeyError("joint")), 3), num_workers=workers)
    assert "env 3, during step" in printed(caught)
    assert "in throw" in printed(caught)


def test_an_exception_in_a_constructor():
    with pytest.raises(OSError, match="no licence") as caught:
        shmvec.Pool([Counter] * 3 + [partial(throw, OSError("no licence"))], num_workers=2)
    assert "env 3, during construction" in printed(caught)


def test_a_crash_in_a_constructor():
    with pytest.raises(shmvec.WorkerDiedError, match="SIGABRT while env 1 was running"):
        shmvec.Pool([Counter, os.abort], num_workers=1)


def test_an_exception_in_reset():
    with shmvec.Pool(counters(4), start_method="fork") as pool:
        pool.set_attr("seeds", None, env_ids=2)
        with pytest.raises(AttributeError) as caught:
            pool.reset()
    assert "env 2, during reset" in printed(caught)


def test_several_failures_in_one_step_are_all_reported():
    def fault(env):
        return os._exit(7) if env.index == 3 else 1 / 0

    with pytest.raises(ZeroDivisionError) as caught:
        run_into(counters(4, on_step=lambda env: env.t == 2 and env.index != 2 and fault(env)))
    for part in "env 0, during step", "env 1, during step", "exited with code 7 while env 3":
        assert part in printed(caught)


class NeedsThree(Exception):
    def __init__(self, one, two, three):
        super().__init__(f"{one}-{two}-{three}")
        self.three = three


def test_an_exception_whose_class_needs_three_arguments():
    with pytest.raises(NeedsThree, match="1-2-3") as caught:
        run_into(failing(lambda: throw(NeedsThree(1, 2, 3)), 0))
    assert caught.value.three == 3


def test_an_exception_that_cannot_be_pickled():
    with pytest.raises(ValueError, match="lock") as caught:
        run_into(failing(lambda: throw(ValueError(threading.Lock())), 0))
    assert "in throw" in printed(caught)


@pytest.mark.parametrize("error", [SystemExit(3), KeyboardInterrupt()], ids=repr)
def test_an_env_cannot_end_the_trainer(error):
    with pytest.raises(shmvec.ShmvecError, match=f"env 1, during step: {type(error).__name__}"):
        run_into(failing(partial(throw, error), 1))


def test_an_info_that_cannot_be_pickled():
    with pytest.raises(TypeError, match="lock") as caught:
        run_into(failing(lambda: {"lock": threading.Lock()}, 3))
    assert "env 3, during step" in printed(caught)


@pytest.mark.parametrize("method", [None, "fork"])
def test_a_segfault(method):
    with pytest.raises(shmvec.WorkerDiedError, match="SIGSEGV while env 3 was running") as caught:
        run_into(failing(partial(ctypes.string_at, 0), 3), start_method=method)
    assert (caught.value.env_ids, caught.value.exitcode) == ([2, 3], -signal.SIGSEGV)
    assert "string_at" in str(caught.value)


def test_a_worker_killed_between_steps():
    with shmvec.Pool(counters(4), num_workers=2) as pool:
        pool.reset()
        pool.step(ZEROS)
        os.kill(pool.worker_pids[0], signal.SIGKILL)
        with pytest.raises(shmvec.WorkerDiedError, match="envs 0, 1, was killed by SIGKILL"):
            pool.step(ZEROS)


def test_a_death_is_reported_while_another_worker_is_stuck():
    fns = counters(4, on_step=lambda env: env.t == 2 and (os._exit(1) if env.index == 2 else stuck_here()))
    with pytest.raises(shmvec.WorkerDiedError) as caught:
        run_into(fns)
    assert caught.value.env_ids == [2, 3]


def test_a_hung_env_is_named_with_its_stack():
    with pytest.raises(shmvec.EnvTimeoutError, match=r"(?s)env 3 .*step_timeout.*in stuck_here") as caught:
        run_into(failing(stuck_here, 3), step_timeout=1)
    assert caught.value.env_ids == [3]
    assert isinstance(caught.value, multiprocessing.TimeoutError)


def test_a_stopped_worker_counts_as_hung():
    with shmvec.Pool(counters(4), num_workers=2, step_timeout=1, start_method="fork") as pool:
        pool.reset()
        os.kill(pid := pool.worker_pids[1], signal.SIGSTOP)
        with pytest.raises(shmvec.EnvTimeoutError, match="envs 2, 3"):
            pool.step(ZEROS)
    assert not is_running(pid)


def test_start_up_has_its_own_deadline():
    with shmvec.Pool([lambda: time.sleep(1.2) or Counter()], step_timeout=1, start_method="fork") as pool:
        assert pool.reset().obs.tolist() == [[0, 0, 0, -1]]
    with pytest.raises(shmvec.EnvTimeoutError, match=r"env 1 .*start_timeout"):
        shmvec.Pool([Counter, stuck_here], num_workers=1, start_timeout=1, start_method="fork")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_failed_call_harms_nothing(workers):
    def make():
        env = Counter()
        env.lock = threading.Lock()
        return env

    with shmvec.Pool([make] * 4, num_workers=workers, max_restarts=5, start_method="fork") as pool:
        pool.reset()
        with pytest.raises(AttributeError, match="nothing") as caught:
            pool.get_attr("nothing", env_ids=[2])
        assert "env 2" in printed(caught)
        with pytest.raises(TypeError, match="lock"):
            pool.get_attr("lock")
        with pytest.raises(TypeError, match="lock"):
            pool.set_attr("x", threading.Lock())
        with pytest.raises(TypeError, match="argument"):
            pool.call("close", 1, 2)
        assert pool.step(ZEROS).rewards.tolist() == [1] * 4
        assert pool.stats()["restarts"] == 0


@pytest.mark.parametrize(
    ("fns", "options", "error", "message"),
    [
        ([], {}, ValueError, "empty"),
        (Counter, {}, TypeError, "list of functions"),
        ([Counter()], {}, TypeError, r"env_fns\[0\] is a Counter"),
        ([Counter], {"num_worker": 2}, TypeError, "did you mean 'num_workers'"),
        ([Counter], {"num_workers": -1}, ValueError, "num_workers"),
        ([Counter], {"num_workers": 1.5}, ValueError, "num_workers"),
        ([Counter], {"step_timeout": 0}, ValueError, "step_timeout"),
        ([Counter], {"start_timeout": float("nan")}, ValueError, "start_timeout"),
        ([Counter], {"max_restarts": True}, ValueError, "max_restarts"),
        ([Counter], {"worker_threads": 0}, ValueError, "worker_threads"),
        ([Counter], {"worker_environ": {"A": 1}}, TypeError, "worker_environ"),
        ([Counter], {"start_method": "clone"}, ValueError, "start_method"),
        ([Counter], {"autoreset_mode": "Never"}, ValueError, "autoreset_mode"),
        ([Counter], {"batch_size": 2}, ValueError, "batch_size"),
        ([Counter, partial(gym.make, "CartPole-v1")], {"num_workers": 0}, RuntimeError, "env 1 has"),
        ([lambda env=Counter(): env] * 2, {"num_workers": 0}, ValueError, "same env"),  # noqa: B008
    ],
)
def test_bad_arguments(fns, options, error, message):
    with pytest.raises(error, match=message):
        shmvec.Pool(fns, **options)


def test_use_from_two_threads_is_an_error(tmp_path):
    def wait_for_leave(_):
        (tmp_path / "inside").touch()
        while not (tmp_path / "leave").exists():
            time.sleep(0.01)

    with shmvec.Pool(counters(1, on_step=wait_for_leave), start_method="fork") as pool:
        pool.reset()
        thread = threading.Thread(target=pool.step, args=([1],))
        thread.start()
        while not (tmp_path / "inside").exists():
            time.sleep(0.01)
        for use in partial(pool.step, [2]), pool.reset, partial(pool.get_attr, "t"), pool.close:
            with pytest.raises(shmvec.UsageError, match="another thread"):
                use()
        (tmp_path / "leave").touch()
        thread.join()
        assert pool.step([3]).obs.tolist() == [[0, 0, 2, 3]]


def test_envs_that_wait_earn_one_warning():
    fns = counters(16, on_step=lambda _: time.sleep(0.01))
    with shmvec.Pool(fns, num_workers=2, start_method="fork") as pool, pytest.warns() as caught:
        pool.reset()
        for _ in range(12):
            pool.step([0] * 16)
    assert ["num_workers=16" in str(warning.message) for warning in caught] == [True]


def test_a_job_that_ends_just_as_it_is_looked_at_starts_no_timeout():
    with shmvec.Pool(counters(1), start_method="fork") as pool:
        pool.async_reset()
        (link,) = pool._stepper.group.links
        assert eventually(lambda: not link.is_busy())
        assert link.silence() == link.silence() == 0


def test_what_a_call_has_to_import_does_not_count_against_step_timeout(tmp_path):
    (tmp_path / "slow_to_import.py").write_text("import time\ntime.sleep(1.5)\nclass Setting: ...")
    script = """
        import shmvec
        from tests.support import Counter

        with shmvec.Pool([Counter], num_workers=1, step_timeout=0.7) as pool:
            import slow_to_import

            pool.set_attr("setting", slow_to_import.Setting())
            print(type(pool.get_attr("setting")[0]).__name__)
    """
    assert run_script(script, tmp_path) == "Setting\n"
