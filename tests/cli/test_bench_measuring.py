import contextlib
import importlib
import json
import os
import subprocess
import time
from functools import partial

import psutil
import pytest

from shmvec.bench import contenders, measure, sizing
from shmvec.bench.ceiling import ceilings
from shmvec.bench.host import Host, HostError, HostGroup, interleave_survivors
from shmvec.bench.measure import Results, Slice, Spread, figure, interleave, repeat
from tests.cli.bench_envs import Metrics, Sleeper
from tests.support import ROOT, eventually


def test_turns_alternate_and_the_warm_up_is_dropped(monkeypatch):
    monkeypatch.setattr(measure, "PAUSE_SECONDS", 0)
    calls = []

    def turn(name, seconds):
        calls.append(name)
        return Slice(len(calls), seconds)

    results = interleave({name: partial(turn, name) for name in "ab"}, rounds=3, seconds=1)
    assert "".join(calls) == "ab" + "ab" + "ba" + "ab"
    assert [turn.steps for turn in results.slices["a"]] == [3, 6, 7]


def test_a_ratio_is_taken_within_each_round():
    results = Results({"a": [Slice(n, 1) for n in (20, 30, 200)], "b": [Slice(n, 1) for n in (10, 30, 100)]})
    assert results.ratio("a", "b") == Spread(2, 1.5, 2)  # The medians' ratio would be 1.


def test_latency_and_cpu_cover_all_turns():
    results = Results({"a": [Slice(1, 1, 2, range(50)), Slice(1, 3, 4, range(50, 100))], "b": [Slice(1, 1)]})
    assert (results.latency("a", 0.5), results.latency("a", 0.99), results.cores("a")) == (50, 99, 1.5)
    assert results.latency("b", 0.5) is None


def test_repeat_counts_the_timed_calls_only():
    calls = []
    turn = repeat(lambda: calls.append(0), 16, warmup=3)(0.002)
    assert turn.steps == 16 * (len(calls) - 3) == 16 * len(turn.latencies)
    assert turn.seconds == pytest.approx(sum(turn.latencies)) and turn.seconds >= 0.002


def test_other_load_counts_only_the_cores_in_use(monkeypatch):
    monkeypatch.setattr(psutil, "cpu_percent", lambda seconds, percpu: [100.0, 50.0, 100.0, 25.0])
    monkeypatch.setattr(sizing.linux, "allowed_cores", lambda: [1, 3])
    assert sizing.other_load() == 0.75


def test_figures():
    assert [figure(x) for x in (0.9123, 1.5, 12.34, 45678.9)] == ["0.912", "1.50", "12.3", "45,679"]


@pytest.mark.usefixtures("forked_hosts")
def test_a_contender_that_raises_dies_or_hangs_loses_only_its_row():
    def holding(contender):
        return partial(contextlib.nullcontext, contender)

    with Host() as shared, Host() as dying, Host() as hanging:
        entries = {
            "fine": shared.open(holding(partial(Slice, 7))),
            "unbuilt": shared.open(partial(int, "x")),
            "dies": dying.open(holding(lambda _: os._exit(3))),
            "hangs": hanging.open(holding(lambda _: time.sleep(60))),
        }
        entries["hangs"].wait()
        hanging.group.set_timeout(0.1)
        results, failures = interleave_survivors(entries, ["fine"], rounds=2, seconds=1)
        assert results.slices == {"fine": [Slice(7, 1)] * 2}
        assert failures["unbuilt"].startswith("ValueError: invalid literal")
        assert failures["dies"] == "its process died (exit status 3)"
        assert failures["hangs"].startswith("no answer within")
        assert eventually(lambda: psutil.Process(hanging.pid).status() == psutil.STATUS_ZOMBIE)
        assert (shared.alive, dying.alive, hanging.alive) == (True, False, False)
        with pytest.raises(HostError, match="invalid literal"):
            interleave_survivors(entries, ["unbuilt"])


@pytest.mark.usefixtures("forked_hosts")
def test_the_hosts_of_a_group_fail_and_close_alone(tmp_path):
    with HostGroup() as group:
        dying, closing, staying = Host(group), Host(group), Host(group)
        closing.open(lambda: contextlib.closing(Metrics(tmp_path / "closed"))).wait()
        with pytest.raises(HostError, match="exit status 3"):
            dying.answer(dying.ask(os._exit, 3))
        closing.close()
        assert (tmp_path / "closed").exists() and not psutil.pid_exists(closing.pid)
        assert staying.answer(staying.ask(os.getpid)) == staying.pid


def test_a_host_can_have_the_packages_of_another_environment():
    script = "import json, numpy, sys; print(json.dumps([numpy.__version__, sys.path]))"
    version, path = json.loads(subprocess.check_output([ROOT / ".venv-legacy/bin/python", "-c", script]))
    with Host(path=[str(ROOT), *path]) as host:
        theirs = host.answer(host.ask(lambda: importlib.import_module("numpy").__version__))
    assert theirs == version != importlib.import_module("numpy").__version__


def test_the_ceilings_count_exactly_the_work_done(tmp_path):
    paths = [tmp_path / str(n) for n in range(3)]
    with ceilings([partial(Metrics, path) for path in paths]) as bounds:
        counted = sum(bounds["lockstep_ceiling"](0.01).steps for _ in range(3))
    logs = {path.read_text() for path in paths}
    assert len(logs) == 1  # An uneven split, yet no process got ahead.
    log = logs.pop()
    assert log == ("rss" * len(log))[: len(log)]
    timed_rounds = len(log) - 3  # Each turn starts with an untimed one.
    assert counted == 3 * timed_rounds


@pytest.mark.usefixtures("forked_hosts")
def test_an_env_that_raises_does_not_leave_the_barrier_spinning():
    with ceilings([Sleeper, partial(Sleeper, -1)]) as bounds, pytest.raises(HostError, match="sleep length"):
        bounds["lockstep_ceiling"](0.01)


def test_time_split_sees_a_slow_worker():
    fns = [Sleeper, partial(Sleeper, 0.1)]
    with contenders.shm_vector_env(fns, num_workers=2, start_method="fork") as contender:
        split = contender.time_split(0.3)
    assert sum(split.values()) == pytest.approx(1)
    assert split["waiting"] == pytest.approx(split["env"], rel=0.3)  # One works, and one waits as long.


def test_first_ready_turns_do_not_count_steps_made_between_them():
    fns = [partial(Sleeper, 0.02)] * 4
    with contenders.first_ready_pool(fns, 2, num_workers=1, start_method="fork") as contender:
        contender(0)
        time.sleep(0.1)  # All four finish meanwhile; counted, they would come at thousands a second.
        assert contender(0).rate < 500
