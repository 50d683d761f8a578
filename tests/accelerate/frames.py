"""Envs with images for observations, for both versions of Gymnasium."""

import atexit
import functools
import itertools

import gymnasium as gym
import numpy as np

from shmvec.envs.accelerate import restore

LAYOUTS = {
    "plain": lambda image: image.copy(),
    "reused": lambda image: image,
    "flipped": lambda image: image.copy()[::-1],
    "fortran": lambda image: np.array(image, order="F"),
    "float": lambda image: image.astype(np.float32),
    "wide": lambda image: image.astype(np.int64),
    "list": lambda image: image.tolist(),
    "cropped": lambda image: image[:1].copy(),
}


class Canvas(gym.Env):
    """Each step repaints nothing, one value, a few rows or everything. One step in six ends the episode."""

    action_space = gym.spaces.Discrete(2)

    def __init__(self, shape, layout="plain", dtype=np.uint8):
        self.observation_space = gym.spaces.Box(0, 255, shape, dtype)
        self.image, self.layout = np.zeros(shape, dtype), layout

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._paint(self.image)
        return LAYOUTS[self.layout](self.image), {}

    def step(self, action):
        rng, flat = self.np_random, self.image.reshape(-1)
        rows = self.image[rng.integers(len(self.image)) :: max(1, len(self.image) // 2)]
        self._paint([flat[:0], flat[rng.integers(flat.size) :][:1], rows, rows, flat][rng.integers(5)])
        terminated, truncated = rng.random(2) < 1 / 12
        return LAYOUTS[self.layout](self.image), rng.standard_normal(), terminated, truncated, {}

    def _paint(self, part):
        if part.dtype.kind == "f":
            part[...] = self.np_random.choice([0.0, -0.0, np.nan, np.inf, -np.inf, 1.5], part.shape)
        else:
            part[...] = self.np_random.integers(0, 256, part.shape)


class Spy(gym.ObservationWrapper):
    """A user's wrapper, whose state depends on every observation."""

    def __init__(self, env):
        super().__init__(env)
        self.total = 0

    def observation(self, observation):
        self.total += int(observation.sum())
        return observation


class CountingAle:
    """Stands in front of an emulator, and counts the screens that are fetched in colour."""

    def __init__(self, ale):
        self.ale, self.screens = ale, 0

    def __getattr__(self, name):
        return getattr(self.ale, name)

    def getScreenRGB(self, *out):
        self.screens += 1
        return self.ale.getScreenRGB(*out)


@functools.cache
def _emulators(cls, game):
    envs = [cls(game=game, frameskip=1, repeat_action_probability=0.0) for _ in range(2)]
    return itertools.cycle([(env, dict(vars(env)), env.ale.cloneState(include_rng=True)) for env in envs])


atexit.register(_emulators.cache_clear)  # Or ALE's bindings report them as leaks.


def emulator(cls, game, seed=0, **attributes):
    """One of two `AtariEnv`s in turn, as good as new. Loading a game takes 0.1 s, as does a seeded reset."""
    env, fresh, state = next(_emulators(cls, game))
    restore(env)
    env.__dict__ = fresh | attributes
    env.ale.restoreState(state)
    env.np_random = np.random.default_rng(seed)
    return env


def memory(value):
    """For `Twins(opaque=...)`: an emulator's RAM and frame number."""
    if hasattr(type(value), "getRAM"):
        return value.getRAM().tobytes(), value.getEpisodeFrameNumber()


def play(twins, steps, seed=0):
    """As `Twins.run`, but with no seeded reset. Returns how many episodes ended."""
    rng, ended = np.random.default_rng(seed), 0
    results = [twins.reset()]
    for action in rng.integers(twins.plain.action_space.n, size=steps):
        results.append(twins.step(action))
        assert not any(isinstance(result, Exception) for result in results), results[-2:]
        if results[-1][2] or results[-1][3]:
            results, ended = [twins.reset()], ended + 1
    return ended


def screens_per_step(env):
    """How many colour screens ALE renders for one step, once the checker has seen its first."""
    ale = env.unwrapped.ale = CountingAle(env.unwrapped.ale)
    env.reset()
    env.step(0), env.step(0)
    before = ale.screens
    env.step(0)
    return ale.screens - before
