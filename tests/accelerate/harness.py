"""Runs an accelerated env beside a plain one, and compares everything bit for bit.

    twins = Twins(make, expect=["ClipAction"])
    twins.reset(seed=0)
    twins.step(action)                    # or twins.run(steps), with sampled actions and resets
    twins.do(lambda env: ...)             # any other call or change, on both

It needs only Gymnasium and numpy, so tests/legacy uses it too.
"""

import collections
import copy
import struct
import warnings

import numpy as np

from shmvec.envs.accelerate import accelerate, known
from shmvec.envs.accelerate.methods import own_state
from shmvec.envs.access import layers

#: Keys and attributes that hold wall-clock times. Only their types are compared.
CLOCKS = {"t", "t_start", "time_queue", "episode_start_time", "episode_start_times", "episode_times"}


def describe(value, opaque=lambda value: None, clock=False):
    """Plain data that is equal for two values only if their types, dtypes, shapes and bits are.

    Objects are opened if they are Gymnasium's helpers or generators. `opaque(value)` describes any other.
    The sign and payload of a NaN are left out: they depend on the operand order that a compiler chose.
    """
    kind = type(value)
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        if array.dtype == object:
            return kind, array.shape, describe(array.tolist(), opaque)
        layout = array.dtype.str, array.shape, array.flags.c_contiguous, array.flags.writeable
        if array.dtype.kind == "f":
            array = np.where(np.isnan(array), np.nan, array).astype(array.dtype)
        bits = repr(array.tolist()) if array.dtype == np.longdouble else array.tobytes()
        return kind, layout, None if clock else bits
    if isinstance(value, float):
        return kind, None if clock or value != value else (value, struct.pack("d", value))
    if value is None or isinstance(value, int | str | bytes | type | np.dtype):
        return kind, value
    if isinstance(value, dict):
        return kind, [(key, describe(item, opaque, key in CLOCKS)) for key, item in value.items()]
    if isinstance(value, tuple | list | collections.deque):
        return kind, [describe(item, opaque, clock) for item in value]
    if isinstance(value, np.random.Generator):
        return kind, describe(value.bit_generator.state)
    if kind.__name__ == "RunningMeanStd":
        return kind, describe(vars(value), opaque)
    if kind.__name__ == "LazyFrames":
        return kind, describe(np.asarray(value))
    return kind, opaque(value)


def assert_same(fast, plain, where="value"):
    """For two results of `describe`. The message has the path to the first difference."""
    if fast == plain:
        return
    if isinstance(fast, tuple | list) and type(fast) is type(plain) and len(fast) == len(plain):
        for index, (one, other) in enumerate(zip(fast, plain, strict=True)):
            keyed = isinstance(one, tuple) and one and isinstance(one[0], str)
            step = f"[{one[0] if keyed else index}]" if isinstance(fast, list) else ""
            assert_same(one, other, where + step)
    raise AssertionError(f"{where}: accelerated {str(fast)[:300]}, but plain {str(plain)[:300]}")


def unverified(env):
    """The digests that the classes in this stack have now, where no `Known` lists them."""
    return {
        stock.path: stock.digest()
        for layer in layers(env)
        for stock, _ in known.RULES.get(known.path_of(type(layer)), [])
        if stock.digest() not in stock.digests
    }


class Twins:
    """Two envs from `make`. Each call goes to both, and compares the results or exceptions, the warnings,
    the arguments afterwards, which arrays share memory, and the state of every layer.

    Args:
        expect: Class names that must be accelerated.
        opaque: See `describe`. Use it for a simulator's state.
    """

    def __init__(self, make, expect=(), opaque=lambda value: None):
        self.fast, self.plain, self._opaque = make(), make(), opaque
        (self.accelerated,) = accelerate([self.fast])
        missing = set(expect) - set(self.accelerated)
        assert not missing, f"{missing} not accelerated; unverified digests: {unverified(self.fast)}"
        self._kept = {id(self.fast): [], id(self.plain): []}

    def do(self, function, *args):
        """`function(env, *args)`. Returns the plain env's result, or the exception that both raised."""
        (_, fast), (result, plain) = (self._observe(env, function, args) for env in (self.fast, self.plain))
        for aspect in plain:
            assert_same(fast[aspect], plain[aspect], aspect)
        return result

    def reset(self, **arguments):
        return self.do(lambda env: env.reset(**arguments))

    def step(self, action):
        return self.do(lambda env, action: env.step(action), action)

    def run(self, steps, seed=0):
        """Play sampled actions, with a reset after each episode. Nothing may raise."""
        space = copy.deepcopy(self.plain.action_space)
        space.seed(seed)
        result = self.reset(seed=seed)
        for _ in range(steps):
            if isinstance(result, Exception):
                break
            ended = len(result) == 5 and (result[2] or result[3])
            result = self.reset() if ended else self.step(space.sample())
        if isinstance(result, Exception):
            raise result

    def _observe(self, env, function, args):
        args = copy.deepcopy(args)
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                result = function(env, *args)
                outcome = describe(result, self._opaque)
            except Exception as error:
                result, outcome = error, (type(error), str(error))
        states = [dict(sorted(own_state(layer).items())) for layer in layers(env)]
        # What a caller has kept of earlier calls must change, or stay, in the same way.
        kept = self._kept[id(env)]
        kept[:] = [*kept[-2:], _arrays([result, args, states])]
        arrays = [array for call in kept[-2:] for array in call]
        return result, {
            "result": outcome,
            "warnings": sorted({(each.category.__name__, str(each.message)) for each in caught}),
            "arguments": describe(args),
            "state": [describe(state, self._opaque) for state in states],
            "earlier arrays": describe(kept[:-1]),
            "shared memory": _sharing(arrays),
        }


def _arrays(value):
    if isinstance(value, np.ndarray):
        return [value]
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in CLOCKS]
    elif type(value).__name__ == "RunningMeanStd":
        value = list(vars(value).values())
    if isinstance(value, tuple | list | collections.deque):
        return [array for item in value for array in _arrays(item)]
    return []


def _sharing(arrays):
    """For each array, the first one that is a view of the same memory."""
    first = {}
    return [first.setdefault(id(_owner(array)), index) for index, array in enumerate(arrays)]


def _owner(array):
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array
