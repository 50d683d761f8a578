"""Random stacks of Gymnasium's wrappers, over an env that returns awkward values. For both versions."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers
from hypothesis import strategies as st

from shmvec.envs.access import layers

OLD = gym.__version__.startswith("0.")

SPECIAL = [0.0, -0.0, 1.0, -10.0, 10.0, 1e-45, 5e-324, 3e19, -3e38, 1e160, -1.7e308, np.inf, -np.inf, np.nan]
REWARD_TYPES = [float, np.float64, np.float32, np.float16, round, np.int64, bool, np.atleast_1d]
FLAG_TYPES = [bool, np.bool_, int]


def awkward(rng, shape, dtype, chance):
    """Values of many sizes, each of which is a special one with this chance."""
    values = rng.normal(size=shape) * 10.0 ** rng.integers(-3, 3)
    with np.errstate(all="ignore"):
        return np.where(rng.random(shape) < chance, rng.choice(SPECIAL, shape), values).astype(dtype)


class Awkward(gym.Env):
    """With `reuses`, it returns the same observation array each time. The info has the action that it got."""

    def __init__(self, space=None, reward_type=float, flag_type=bool, chance=0.0, reuses=False, dtype="f"):
        self.observation_space = spaces.Box(-9, 9, (3,)) if space is None else space
        self.action_space = spaces.Box(np.array([-1, 0], dtype), np.array([2, 0.5], dtype), dtype=dtype)
        self.reward_type, self.flag_type, self.chance, self.reuses = reward_type, flag_type, chance, reuses
        self.obs = None

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(), {}

    def step(self, action):
        rng = self.np_random
        reward = awkward(rng, (), float, self.chance).item()
        if self.reward_type in (round, np.int64):
            reward = np.clip(np.nan_to_num(reward), -(2**62), 2**62).item()
        with np.errstate(all="ignore"):
            reward = self.reward_type(reward)
        terminated, truncated = map(self.flag_type, (rng.random(2) < 0.1).tolist())
        return self._observe(), reward, terminated, truncated, {"action": action}

    def _observe(self):
        obs = self._draw(self.observation_space)
        if self.reuses and isinstance(self.obs, np.ndarray):
            self.obs[...] = obs
        else:
            self.obs = obs
        return self.obs

    def _draw(self, space):
        if isinstance(space, spaces.Dict):
            return {key: self._draw(part) for key, part in [*space.items()][::-1]}
        if isinstance(space, spaces.Tuple):
            return tuple(map(self._draw, space))
        if isinstance(space, spaces.Box):
            return awkward(self.np_random, space.shape, space.dtype, self.chance)
        space.seed(int(self.np_random.integers(2**31)))
        return space.sample()


class Scribbler(gym.Wrapper):
    """A user's layer, which writes into what passes through it and keeps it."""

    def step(self, action):
        self.last = obs, *_ = self.env.step(action)
        for array in action, obs:
            if isinstance(array, np.ndarray) and array.ndim and array.flags.writeable:
                array.flat[0] = 0
        return self.last


def transform_observation(env, function):
    return wrappers.TransformObservation(env, function, *([] if OLD else [env.observation_space]))


def as_made(env, limit):
    return wrappers.TimeLimit(wrappers.OrderEnforcing(wrappers.PassiveEnvChecker(env)), limit)


def clipper(low, high):
    return lambda value: np.clip(value, low, high)


def control_stack(env):
    """As CleanRL's PPO has it."""
    env = wrappers.ClipAction(wrappers.RecordEpisodeStatistics(wrappers.FlattenObservation(env)))
    env = transform_observation(wrappers.NormalizeObservation(env), lambda obs: np.clip(obs, -10, 10))
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda reward: np.clip(reward, -10, 10))


def layer(env, name):
    """The outermost layer of this class."""
    return next(each for each in layers(env) if type(each).__name__ == name)


def _box(shape, dtype):
    return spaces.Box(0, 9, shape, dtype)


def _wrap(function, *strategies):
    return st.tuples(st.just(function), *strategies)


pick = st.sampled_from
_boxes = st.builds(
    _box, pick([(3,), (1,), (2, 5), (), (60,)]), pick(["f", "d", "f", "d", "e", "B", "i", "l"])
)
_leaves = _boxes | pick([spaces.Discrete(3, start=-1), spaces.MultiBinary(2), spaces.MultiDiscrete([2, 3])])
_trees = st.recursive(
    _leaves,
    lambda parts: (
        st.builds(spaces.Tuple, st.lists(parts, min_size=1, max_size=3))
        | st.builds(spaces.Dict, st.dictionaries(pick("abc"), parts, min_size=1))
    ),
    max_leaves=4,
)
_epsilons = pick([1e-8, 1e-3, 1, np.float32(0.1), np.float64(1e-5), 1e-60])
_gammas = pick([0.99, 0.5, 0, 1, np.float32(0.9), np.float64(0.999)])
_bounds = pick(
    [(-10, 10), (-1.0, 0.0), (0, 0.3), (np.float64(-0.1), 10**30), (np.float32(0.1), None), (2, 1)]
)
_functions = st.builds(lambda bounds: clipper(*bounds), _bounds) | pick(
    [
        lambda value: np.clip(value / 3, a_min=-0.0, a_max=1),
        lambda value: np.clip(value, 0.0, a_max=None),
        lambda value: np.clip(value, -1, 1, value),
        lambda value, limit=0.5: np.clip(value, -limit, limit),
        lambda value: np.clip(value, 1),
        lambda value, get=getattr: np.clip(get(np, "sin")(value), 0, 1),
        np.tanh,
    ]
)

ENVS = st.fixed_dictionaries(
    {
        "space": _boxes | _trees,
        "reward_type": pick([float, np.float64]) | pick(REWARD_TYPES),
        "flag_type": st.just(bool) | pick(FLAG_TYPES),
        "chance": pick([0, 0, 0.03, 0.3]),
        "reuses": st.booleans(),
        "dtype": pick("fd"),
    }
)
#: Each is a function of an env, and its further arguments.
WRAPPERS = st.one_of(
    _wrap(wrappers.FlattenObservation),
    _wrap(wrappers.RecordEpisodeStatistics),
    _wrap(wrappers.ClipAction),
    _wrap(wrappers.RescaleAction, pick([-1, -1000.0]), pick([1, 1000.0])),
    _wrap(wrappers.NormalizeObservation, _epsilons),
    _wrap(wrappers.NormalizeReward, _gammas, _epsilons),
    _wrap(transform_observation, _functions),
    _wrap(wrappers.TransformReward, _functions),
    _wrap(as_made, st.integers(1, 9)),
    _wrap(control_stack),
    _wrap(Scribbler),
    *(
        []
        if OLD
        else [
            _wrap(lambda env, bounds: wrappers.ClipReward(env, *bounds), _bounds),
            _wrap(wrappers.TransformAction, _functions, st.none()),
            _wrap(wrappers.DtypeObservation, pick([np.float32, np.float64])),
        ]
    ),
)
ACTION_FORMS = pick([lambda action: action.astype("f"), np.array]) | pick(
    [
        lambda action: action.astype("e"),
        lambda action: action.astype("i"),
        np.ndarray.tolist,
        np.ma.array,
        np.atleast_2d,
        lambda action: action[0],
        np.diff,
        str,
    ]
)
