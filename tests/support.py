"""Envs and comparisons that tests share."""

import subprocess
import sys
import textwrap
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
from gymnasium import spaces

ROOT = Path(__file__).parent.parent


class Counter(gym.Env):
    """Observes [index, episode, step, last action]. `on_step(env)` may misbehave, or return an info."""

    observation_space = spaces.Box(-np.inf, np.inf, (4,), np.float64)
    action_space = spaces.Discrete(1000)

    def __init__(self, index=0, length=5, on_step=None):
        self.index, self.length, self.on_step = index, length, on_step
        self.episode = self.t = -1
        self.seeds, self.options = [], []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self.options.append(options)
        self.episode, self.t = self.episode + 1, 0
        return self._observe(-1), {}

    def step(self, action):
        self.t += 1
        info = self.on_step(self) if self.on_step else None
        return self._observe(action), float(self.t), self.t >= self.length, False, info or {}

    def _observe(self, action):
        return np.array([self.index, self.episode, self.t, action], np.float64)


class Probe(Counter):
    """Holds whatever it is given. `call("run", function)` gives `function(env)`."""

    def __init__(self, held=None):
        super().__init__()
        self.held = held

    def run(self, function):
        return function(self)


class Scripted(gym.Env):
    """Observes `observe(step)`, whatever its space says."""

    action_space = spaces.Discrete(2)

    def __init__(self, space=action_space, observe=lambda _: 0, reward=0.0, length=10_000):
        self.observation_space, self.observe, self.reward, self.length = space, observe, reward, length

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.observe(0), {}

    def step(self, action):
        self.t += 1
        return self.observe(self.t), self.reward, self.t >= self.length, False, {}


def counters(count, **kwargs):
    return [lambda index=index: Counter(index, **kwargs) for index in range(count)]


def assert_same(got, want, where="result"):
    """Equal in structure, type, dtype and every bit."""
    assert type(got) is type(want), f"{where}: {type(got)} is not {type(want)}"
    if isinstance(want, dict):
        assert set(got) == set(want), f"{where}: keys {list(got)} are not {list(want)}"
        for key in want:
            assert_same(got[key], want[key], f"{where}[{key!r}]")
    elif isinstance(want, list | tuple):
        assert len(got) == len(want), f"{where}: length {len(got)} is not {len(want)}"
        for index, (one, other) in enumerate(zip(got, want, strict=True)):
            assert_same(one, other, f"{where}[{index}]")
    elif isinstance(want, np.ndarray | np.generic):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), f"{where}: {got!r} is not {want!r}"
        if want.dtype == object:
            assert_same(list(got.flat), list(want.flat), where)
        else:
            assert got.tobytes() == want.tobytes(), f"{where}: {got!r} is not {want!r}"
    else:
        assert got == want or (got != got and want != want), f"{where}: {got!r} is not {want!r}"


def start_script(source, folder, flags=("-u",), arguments=(), **kwargs):
    """Run `source` as a user's script, which can import the test suite's envs."""
    path = Path(folder) / "script.py"
    path.write_text(f"import sys; sys.path.append({str(ROOT)!r})\n" + textwrap.dedent(source))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *flags, str(path), *arguments], cwd=folder, **pipes | kwargs)


def run_script(source, folder, **kwargs):
    """Run a script that must succeed, and return what it printed."""
    with start_script(source, folder, **kwargs) as process:
        try:
            out, err = process.communicate(timeout=360)
        finally:
            process.kill()
    assert process.returncode == 0, err
    return out


def template_of(pool):
    """The process that the pool's workers were forked from, which is the child started just before them."""
    others = [child for child in psutil.Process().children() if child.pid not in pool.worker_pids]
    return max(others, key=psutil.Process.create_time)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def eventually(condition, seconds=20):
    """Whether `condition()` comes true. The limit only keeps a failing test from hanging."""
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
