"""What the tests of one env's capture share, on every version of Gymnasium."""

import copy

import gymnasium
import numpy as np

from shmvec.envs import snapshots
from shmvec.envs.accelerate import accelerate


def plain(value):
    """Comparable with `==`, bit for bit, and without the wall-clock time of an episode."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items() if key != "t"}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, np.ndarray | np.generic) or hasattr(value, "__array__"):
        value = np.asarray(value)
        return value.dtype, value.shape, plain(value.tolist()) if value.dtype == object else value.tobytes()
    return value


def play(env, steps, seed=0):
    space, results = copy.deepcopy(env.action_space), []
    space.seed(seed)
    for _ in range(steps):
        result = env.step(space.sample())
        results.append(plain(result))
        if np.ndim(result[2]) == 0 and (result[2] or result[3]):
            results.append(plain(env.reset()))
    return results


def load(env, state):
    snapshots.loader(env, state)()
    return env


def check_goes_on(source, target, before=10, after=30, seed=0, fast=(False, False)):
    """A state saved after `before` steps gives the same next steps in the target and in the source."""
    accelerate([source] if fast[0] else [])
    source.reset(seed=seed)
    play(source, before, seed)
    state = snapshots.save(source)
    expected = play(source, after, seed + 1)
    for env, is_fast in zip((target, source), fast[::-1], strict=True):
        load(env, state)
        accelerate([env] if is_fast else [])
        assert play(env, after, seed + 1) == expected


class Walk(gymnasium.Env):
    """Observes what `draw(env)` gives. `build(env)` gives it its attributes."""

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (), np.float64)
    action_space = gymnasium.spaces.Discrete(3)

    def __init__(self, build=lambda env: None, draw=lambda env: env.np_random.random()):
        self.draw = draw
        build(self)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.array(0.0), {}

    def step(self, action):
        return np.array(self.draw(self), np.float64), 0.0, False, False, {}


def holding(**values):
    return Walk(lambda env: vars(env).update(values))
