import contextlib
import itertools
import json
import os
import time

import numpy as np
import pytest

import shmvec
from tests.support import Counter, counters

ACTIONS = np.zeros(3, np.int64)


def read(path):
    """The spans of each worker in order of time, and the file's `otherData`."""
    data = json.loads(path.read_text())
    spans = sorted((event for event in data["traceEvents"] if event["ph"] == "X"), key=lambda e: e["ts"])
    titles = {e["tid"]: e["args"]["name"] for e in data["traceEvents"] if e["name"] == "thread_name"}
    tracks = {title: [span for span in spans if span["tid"] == tid] for tid, title in titles.items()}
    return tracks, data["otherData"]


def names(spans):
    return [span["name"] for span in spans if span["name"] not in ("wait", "env reset")]


def hooks(session):
    return session.observer, session.buffers.on_reset


@pytest.fixture(scope="module")
def pool():
    with shmvec.Pool(counters(3, length=2), num_workers=2) as pool:
        yield pool


def test_each_worker_has_its_jobs_and_the_waits_between_them(pool, tmp_path):
    path = tmp_path / "trace.json"
    path.write_text("an earlier file, " * 1000)
    with pool.trace(path):
        pool.reset()
        pool.step(ACTIONS)
        pool.step(ACTIONS)
        pool.get_attr("t", env_ids=2)
    pool.step(ACTIONS)

    tracks, about = read(path)
    assert about == {"format": "shmvec-trace", "version": 1, "dropped_events": 0}
    assert {title: names(spans) for title, spans in tracks.items()} == {
        "worker 0: envs 0, 1": ["reset", "step", "step"],
        "worker 1: env 2": ["reset", "step", "step", "call"],
    }
    for spans, envs in zip(tracks.values(), ([0, 1], [2]), strict=True):
        top = [span for span in spans if span["name"] != "env reset"]
        assert {span["name"] for span in top[1::2]} == {"wait"}
        assert all(0 < b["ts"] - (a["ts"] + a["dur"]) < 0.01 for a, b in itertools.pairwise(top))
        resets = [span for span in spans if span["name"] == "env reset"]
        assert [span["args"]["env"] for span in resets] == 2 * envs
        ending_step = top[4]
        assert ending_step["ts"] < resets[-1]["ts"] < ending_step["ts"] + ending_step["dur"]


def test_nothing_stays_hooked_afterwards(pool, tmp_path):
    for _ in range(2):  # The second begins before the workers have seen the first end.
        with pool.trace(tmp_path / "trace.json"):
            pool.reset()
    assert [names(spans) for spans in read(tmp_path / "trace.json")[0].values()] == [["reset"]] * 2
    pool.step(ACTIONS)
    assert pool._stepper.broadcast(hooks) == [(None, None)] * 2


def test_only_the_newest_events_are_kept(tmp_path):
    pool = shmvec.Pool(counters(3, length=1000), num_workers=0)
    with pool, pool.trace(tmp_path / "trace.json", max_events=10):
        pool.reset()
        for _ in range(100):
            pool.step(ACTIONS)
        pool.get_attr("t")
    tracks, about = read(tmp_path / "trace.json")
    assert names(*tracks.values()) == ["step"] * 9 + ["call"]
    assert about["dropped_events"] >= 91 + 3 + 1


def test_bad_use_is_refused_at_once_and_changes_nothing(pool, tmp_path):
    with pytest.raises(FileNotFoundError), pool.trace(tmp_path / "no" / "trace.json"):
        pytest.fail("entered")
    with pytest.raises(ValueError, match="max_events must be"), pool.trace(tmp_path / "a", max_events=0):
        pytest.fail("entered")
    with pytest.raises(shmvec.ShmvecError, match="max_events"), pool.trace(tmp_path / "a", max_events=10**15):
        pytest.fail("entered")
    with pool.trace(tmp_path / "outer.json"):
        with pytest.raises(shmvec.UsageError, match="already being traced"), pool.trace(tmp_path / "a"):
            pytest.fail("entered")
        pool.reset()
    assert [path.name for path in tmp_path.iterdir()] == ["outer.json"]
    assert [names(spans) for spans in read(tmp_path / "outer.json")[0].values()] == [["reset"]] * 2
    pool.reset()


def test_a_trace_goes_on_over_a_restart_and_survives_the_pool(tmp_path):
    def crash(env):
        if env.t == 2:
            os._exit(1)

    pool = shmvec.Pool([lambda: Counter(on_step=crash)], max_restarts=1)
    with pytest.raises(shmvec.WorkerDiedError), pool.trace(tmp_path / "trace.json"), pool:
        pool.reset()
        while True:
            pool.step([0])
    (spans,) = read(tmp_path / "trace.json")[0].values()
    assert [name for name in names(spans) if name != "call"] == ["reset", "step", "restart", "step", "step"]


def test_a_hung_env_does_not_hold_the_trace_back(tmp_path):
    envs = shmvec.ShmVectorEnv([lambda: Counter(on_step=lambda _: time.sleep(600))])
    with contextlib.ExitStack() as stack:
        stack.callback(envs.close, terminate=True)
        with pytest.raises(shmvec.EnvTimeoutError), envs.trace(tmp_path / "trace.json"):
            envs.reset()
            envs.step_async([0])
            envs.step_wait(timeout=0.01)
    (spans,) = read(tmp_path / "trace.json")[0].values()
    assert [span["name"] for span in spans] == ["reset", "env reset"]
