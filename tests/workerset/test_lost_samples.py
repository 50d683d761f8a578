"""An interrupt, a failed write or slow start-up work costs a set no sample and no count."""

import signal
import threading
import time

import numpy as np
import pytest
from gymnasium import spaces

from shmvec import DatasetReader, Fragment, WorkerSet
from shmvec.workerset import interrupts
from tests.interrupts import Interrupter
from tests.support import Counter, Scripted, assert_same, eventually
from tests.workerset.parts import Constant, Noisy, alone, assert_same_fragments, cartpole, counter


def steps(fragments):
    """The number of each step of a `counter`, whose episodes have three."""
    obs = Fragment.concat(list(fragments)).obs
    return (3 * obs[:, 1] + obs[:, 2]).tolist()


def test_an_interrupt_while_a_sample_is_counted_or_written(tmp_path):
    interrupter = Interrupter(
        "workerset/outputs.py", "workerset/filters.py", "datasets/writer.py", "datasets/files.py"
    )
    options = {"fragment_length": 4, "observation_filter": "mean_std", "output": tmp_path}
    got = []
    with WorkerSet(counter, Constant, num_workers=1, **options) as workers:
        while interrupter.run(lambda: got.extend(workers.sample())):
            got.extend(workers.sample())
        total = 4 * len(got)
        assert len(got) > 50 and workers.stats()["steps"] == total
        assert len(workers.finished_episodes()) == total // 3
        assert workers.get_filters()["default"]["obs"]["count"] == total + 1
    for fragments in got, DatasetReader(tmp_path):
        assert Fragment.concat(list(fragments)).t.tolist() == [step % 3 for step in range(total)]


@pytest.mark.parametrize(
    ("sample", "options"),
    [
        (lambda workers: workers.sample(), {"observation_filter": "mean_std"}),
        (lambda workers: workers.local_worker().sample(), {"batch_mode": "complete_episodes"}),
    ],
)
def test_an_interrupt_anywhere_changes_nothing_that_the_local_worker_samples(sample, options):
    def totals(workers):
        return workers.stats(), workers.get_filters(), [*map(vars, workers.finished_episodes())]

    files = "shmvec/workerset/", "policy/randomness", "workers/gate", "stepping/stepper", "envs/python"
    interrupter, got, handler = Interrupter(*files), [], signal.getsignal(signal.SIGINT)
    options = options | {"fragment_length": 3, "max_steps": 2, "envs_per_worker": 2}
    with alone(cartpole, Noisy, **options) as troubled, alone(cartpole, Noisy, **options) as calm:
        got.extend(sample(troubled))
        try:
            while interrupter.run(lambda: got.extend(sample(troubled))):
                got.extend(sample(troubled))
            assert signal.getsignal(signal.SIGINT) is handler
        finally:
            signal.signal(signal.SIGINT, handler)
        assert len(interrupter.visited) > 200
        assert_same_fragments(got, [each for _ in got[::2] for each in sample(calm)])
        assert_same(totals(troubled), totals(calm))


def test_a_sample_that_goes_on_after_a_sync_has_the_version_of_each_step():
    def on_step(env):
        if (env.episode, env.t) == (0, 2):
            signal.raise_signal(signal.SIGINT)

    with alone(fragment_length=4, env_config={"on_step": on_step}) as workers:
        with pytest.raises(KeyboardInterrupt):
            workers.sample()
        workers.sync_weights()
        (fragment,) = workers.sample()
    assert (steps([fragment]), fragment.versions.tolist()) == ([0, 1, 2, 3], [0, 0, 1, 1])


@pytest.mark.parametrize("presses", [1, 2])
def test_a_hung_step_is_given_up_and_the_steps_before_it_stay(presses, monkeypatch):
    def on_step(env):
        if (env.index, env.episode, env.t) == (1, 0, 3):
            for _ in range(presses):
                signal.raise_signal(signal.SIGINT)
            time.sleep(600)

    monkeypatch.setattr(interrupts, "PATIENCE_SECONDS", 0.05 if presses == 1 else 600)
    with alone(fragment_length=4, envs_per_worker=2, env_config={"on_step": on_step}) as workers:
        with pytest.raises(KeyboardInterrupt):
            workers.sample()
        for fragment in workers.sample():
            assert (fragment.t.tolist(), fragment.truncated.tolist()) == ([0, 1, 0, 1], [0, 1, 0, 0])
            assert fragment.next_obs[:, 2].tolist() == [1, 2, 1, 2]
            assert fragment.episode_ids[1] != fragment.episode_ids[2]
        assert workers.stats()["steps"] == 8


def test_a_ctrl_c_handler_that_does_not_raise_runs_at_once():
    seen = []

    def on_step(env):
        signal.raise_signal(signal.SIGINT)
        return {"seen": len(seen)}

    usual = signal.signal(signal.SIGINT, lambda *_: seen.append(1))
    try:
        with alone(fragment_length=2, env_config={"on_step": on_step}) as workers:
            assert workers.sample()[0].infos == [{"seen": 1}, {"seen": 2}]
    finally:
        signal.signal(signal.SIGINT, usual)


def test_a_write_that_fails_is_made_by_the_next_call_or_by_stop(tmp_path):
    def sample_with_blocked_draft():
        draft.mkdir()
        with pytest.raises(IsADirectoryError):
            workers.sample()
        draft.rmdir()

    draft = tmp_path / "data" / "shards" / "draft.tmp"
    with alone(output=tmp_path, fragment_length=4) as workers:
        sample_with_blocked_draft()
        assert steps(workers.sample()) == [0, 1, 2, 3]
        sample_with_blocked_draft()
    assert steps(DatasetReader(tmp_path)) == list(range(8))


def test_a_sample_that_the_dataset_refuses_is_returned_by_the_next_call(tmp_path):
    config = {"on_step": lambda env: None if env.episode else {"odd": object()}}
    with alone(output=tmp_path, fragment_length=3, env_config=config) as workers:
        with pytest.raises(TypeError, match="an info cannot be written"):
            workers.sample()
        assert steps(workers.sample() + workers.sample()) == list(range(6))
    assert steps(DatasetReader(tmp_path)) == [3, 4, 5]


def test_an_interrupted_sample_of_one_worker_comes_with_its_next(tmp_path):
    def on_step(env):
        (tmp_path / "stepping").touch()
        eventually((tmp_path / "go").exists)

    def interrupt():
        eventually((tmp_path / "stepping").exists)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    options = {"fragment_length": 2, "env_config": {"on_step": on_step}}
    with WorkerSet(counter, Constant, num_workers=1, **options) as workers:
        (worker,) = workers.remote_workers()
        (thread := threading.Thread(target=interrupt)).start()
        with pytest.raises(KeyboardInterrupt):
            worker.sample()
        thread.join()
        (tmp_path / "go").touch()
        assert (steps(worker.sample()), workers.stats()["steps"]) == ([0, 1], 2)


def test_the_filter_is_compiled_before_the_first_step():
    def signatures(worker):
        from shmvec.compiled import stats

        return [len(kernel.signatures) for kernel in (stats._add, stats._pool, stats._standardize)]

    with WorkerSet(counter, Constant, num_workers=1, observation_filter="mean_std") as workers:
        (worker,) = workers.remote_workers()
        before = worker.apply(signatures)
        workers.sample(), workers.sample()
        assert worker.apply(signatures) == before and all(before)


def test_building_envs_again_is_no_hung_step(tmp_path):
    def on_step(env):
        if not (tmp_path / "raised").exists():
            (tmp_path / "raised").touch()
            raise ZeroDivisionError

    def creator(context):
        time.sleep(1.5 * (tmp_path / "raised").exists())
        return Counter(on_step=on_step)

    with WorkerSet(creator, Constant, num_workers=1, step_timeout=0.7, fragment_length=2) as workers:
        with pytest.raises(ZeroDivisionError):
            workers.sample()
        assert steps(workers.sample()) == [0, 1]


@pytest.mark.parametrize(
    ("bad", "length", "message"),
    [([np.nan], 9, "env 2: obs: a sample holds nan"), ([0, 0], 1, "env 2: the final observation has shape")],
)
def test_a_bad_observation_names_its_env(bad, length, message):
    def creator(context):
        values = [[0.0], bad if context.vector_index == 2 else [0.0]]
        return Scripted(spaces.Box(-1, 1, (1,)), lambda t: np.float32(values[t]), length=length)

    with (
        alone(creator, envs_per_worker=4, observation_filter="mean_std") as workers,
        pytest.raises(ValueError, match=message),
    ):
        workers.sample()
