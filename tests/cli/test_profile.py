"""The layers' costs, and telling an env's time from that of other programs. Envs here burn CPU time."""

import contextlib
import os
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import gymnasium as gym
import psutil
import pytest

from benchmarks.workloads import make_pong
from shmvec.bench import sizing
from shmvec.bench.host import Host
from shmvec.bench.profile import _timers, profile
from shmvec.envs.accelerate import accelerate
from shmvec.envs.access import layers
from tests.cli.bench_envs import Burner, Sleeper, Thrice, burn, stack

pytestmark = pytest.mark.usefixtures("forked_hosts")


@contextlib.contextmanager
def rival():
    """Another program, on the one core that this process and its new children are left with."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    with subprocess.Popen(
        [sys.executable, "-Sc", "print(flush=True)\nwhile True: pass"], stdout=-1
    ) as process:
        try:
            process.stdout.readline()
            yield
        finally:
            process.kill()
            os.sched_setaffinity(0, cores)


@pytest.mark.parametrize(
    ("costs", "expected"), [({"wrapper": 0.002}, 1), ({"step": 0.001}, 2), ({"reset": 0.005}, "resets")]
)
def test_the_planted_cost_is_the_next_to_work_on(costs, expected):
    found = profile(partial(stack, **costs), 0.1, 60)
    assert [(layer.name, layer.accelerated, layer.calls) for layer in found.layers] == [
        ("ClipAction", True, 1),
        ("Thrice", False, 1),
        ("Burner", False, 3),
    ]
    assert (found.next, round(found.episode_steps)) == (expected, 2)


def test_time_lost_to_another_program_is_no_layers_and_no_sign_of_waiting():
    fn = partial(stack, wrapper=0.006, step=0.001, reset=0.004)
    with rival():
        found, cost = profile(fn, 1.5, 60), sizing.probe(fn)
    assert [layer.seconds for layer in found.layers[1:]] == pytest.approx([0.006, 0.003], rel=0.4)
    assert found.reset_seconds == pytest.approx(0.004, rel=0.4)
    assert cost.cpu_share > 0.7 and cost.accelerated


def test_an_env_that_waits_and_never_ends_has_a_profile():
    found = profile(partial(Sleeper, 0.002), 0.05, 60)
    (layer,) = found.layers
    assert layer.seconds == layer.plain_seconds > 0.0019
    assert (found.episode_steps, found.next) == (None, 0)


def test_timers_show_on_no_layer_and_keep_a_layers_own_step():
    class Derived(Thrice):
        def step(self, action):
            return super().step(action)

    outer = Thrice(middle := Derived(inner := Thrice(core := Burner(), 0), 0), 0)
    chain, own, events = [outer, middle, inner, core], [], []
    for layer in chain[:3]:
        layer.step = lambda action, layer=layer: own.append(layer) or type(layer).step(layer, action)

    def looks():
        return [(type(layer), type(layer).step, vars(layer).get("step")) for layer in chain]

    outer.reset()
    before = looks()
    with _timers(chain, events):
        assert looks() == before
        outer.step(None)
    assert [own.count(layer) for layer in chain[:3]] == [1, 3, 9]
    assert [[depth for depth, _ in events].count(depth) for depth in (1, 2, 3)] == [3, 9, 27]
    assert looks() == before and vars(Thrice)["step"] is Thrice.step


def test_timers_leave_a_frame_skip_accelerated():
    def screens_fetched(env, timed):
        calls = []
        with _timers(list(layers(env)) if timed else [], []):
            sys.setprofile(lambda frame, event, _: calls.append((event, frame.f_code.co_qualname)))
            try:
                env.step(0)
            finally:
                sys.setprofile(None)
        return calls.count(("call", "AtariEnv._get_obs"))

    with gym.wrappers.AtariPreprocessing(make_pong(frameskip=1)) as env:
        env.reset(seed=0)
        assert screens_fetched(env, timed=True) == 4
        accelerate([env])
        assert screens_fetched(env, timed=False) == screens_fetched(env, timed=True) == 0


def load_while(work, seconds):
    with (meter := sizing.LoadMeter()).running():
        work(seconds)
    return meter.load()


def test_the_meter_counts_other_programs_and_not_its_own(monkeypatch):
    with rival(), Host() as host:  # The rival is no descendant of the host.
        assert sizing.is_busy(host.answer(host.ask(load_while, time.sleep, 1)))

    def only_ours(percpu):
        return [SimpleNamespace(user=time.process_time(), nice=0, system=0, steal=0)]

    monkeypatch.setattr(psutil, "cpu_times", only_ours)
    monkeypatch.setattr(sizing.linux, "allowed_cores", lambda: [0])
    assert load_while(burn, 0.3) < 0.1
