"""What a user's functions may be, the errors that they get, and the disk cache."""

import collections
import enum
import os
import random
import types

import numba
import numpy as np
import pytest
from gymnasium import spaces

from shmvec import CompiledEnv, Pool, ShmvecError, sincos
from shmvec.compiled.fingerprint import fingerprint
from tests.support import run_script

Move = enum.IntEnum("Move", "UP DOWN")


def reset(state, params, rng):
    state.x = 0.0


def step(state, params, action, rng):
    return 0.0, False


def define(**changes):
    usual = {"reset": reset, "step": step, "state": {"x": 0.0}, "params": {"k": 1.0}}
    usual |= {"observation_space": spaces.Box(-1, 1, (1,)), "action_space": spaces.Discrete(2)}
    return CompiledEnv(**usual | changes)


def plain_helper(x):
    return x


def misspelt(state, params, action, rng):
    return state.y, False


def misspelt_target(state, params, rng):
    state.y = 1.0


def calls_python(state, params, action, rng):
    return plain_helper(1.0), False


def bad_operand(state, params, action, rng):
    return state.x + "one", False


def unknown_draw(state, params, action, rng):
    return rng.poisson(), False


def global_draw(state, params, action, rng):
    return np.random.normal(), False


def global_draw_after_an_enum(state, params, action, rng):
    return Move.UP.value + np.random.normal(), False


def global_draw_by_alias(state, params, action, rng):
    return np.random.ranf(), False


def global_generator_in_a_variable(state, params, action, rng):
    source = random
    return source.random(), False


def imports(state, params, action, rng):
    import math

    return math.pi, False


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"step": misspelt}, r"(?s)step does not compile.*'y'.*`state` has: x.*return state.y, False"),
        ({"reset": misspelt_target}, r"(?s)reset does not compile.*`state` has: x.*state.y = 1.0"),
        ({"step": calls_python}, r"(?s)plain_helper.*@numba.njit.*test_kernels.py\", line \d+"),
        ({"step": bad_operand}, r"(?s)add\(float64, .*state.x \+ \"one\""),
        ({"step": unknown_draw}, r"(?s)poisson.*`rng` has: random"),
        ({"step": global_draw}, r"np.random.normal.*draw from the `rng` argument"),
        ({"step": global_draw_after_an_enum}, r"np.random.normal.*draw from the `rng` argument"),
        ({"step": global_draw_by_alias}, r"np.random.ranf.*draw from the `rng` argument"),
        ({"step": global_generator_in_a_variable}, r"uses random, .*draw from the `rng` argument"),
        ({"step": imports}, r"step does not compile.*IMPORT_NAME"),
        ({"step": lambda s, p, a, r: (False, 1.0)}, r"must return \(reward, terminated\)"),
        ({"step": lambda s, p, a, r: 1.0}, r"returns float64, but"),
        ({"observe": lambda s, p, obs: s.x}, "must write into `obs` and return nothing"),
    ],
)
def test_a_kernel_that_does_not_compile_gives_a_short_error(changes, message):
    with pytest.raises(ShmvecError, match=message) as caught:
        Pool([define(**changes)] * 2)
    assert len(str(caught.value).splitlines()) <= 6
    assert "loops.py" not in str(caught.value)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"step": reset}, r"step is called as step\(state, params, action, rng\), but is defined as reset"),
        ({"reset": 3}, "reset must be a plain function"),
        ({"state": ["x"]}, "state must be a dict"),
        ({"state": {"x": "far"}}, r"state\['x'\] must be a bool, an int"),
        ({"state": {"step": 0.0}}, "cannot have a field 'step'"),
        ({"state": {"x": 0.0, "y": 0.0}}, "without `observe`, the state must be 1 numbers"),
        ({"observation_space": spaces.Discrete(3)}, "without `observe`"),
        ({"params": {"x": 0.0}}, "'x' is a field of both"),
        ({"reset_options": ["low"]}, "reset_options must list names from params"),
        ({"action_space": spaces.Dict(a=spaces.Discrete(2))}, "action_space must be a Box"),
        ({"max_episode_steps": 0}, "max_episode_steps must be an integer"),
    ],
)
def test_a_bad_definition_is_refused_at_once(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        define(**changes)


def reading(value):
    return lambda: value


def calling(value):
    helper, module = numba.njit(reading(value)), types.ModuleType("settings")
    module.helper = helper
    return lambda: module.helper() + np.sin(1.0) + sincos(1.0)[0]


@pytest.mark.parametrize("build", [reading, calling])
def test_the_fingerprint_follows_constants_through_helpers_and_modules(build):
    pair = collections.namedtuple("Pair", "a b")
    values = [1, 1.0, True, (1, 2), pair(1, 2), np.zeros(2000), np.eye(1, 2000, 999)[0], np.float32(1)]
    digests = [fingerprint(build(value)) for value in values]
    assert len({*digests} - {None}) == len(values)
    assert digests == [fingerprint(build(value)) for value in values]


@pytest.mark.parametrize("value", [plain_helper, Move.UP, np, numba.vectorize(step)])
def test_what_cannot_be_seen_into_has_no_fingerprint(value):
    assert fingerprint(reading(value)) is None


def test_an_env_without_a_fingerprint_still_runs():
    env = define(step=lambda state, params, action, rng: (Move.DOWN.value, True))()
    env.reset()
    assert env.step(0)[1:3] == (2.0, True)


def test_a_scripts_env_is_cached_on_disk_but_never_stale(tmp_path):
    script = """
        import helpers, shmvec
        from gymnasium import spaces

        def reset(state, params, rng):
            state.x = helpers.start()

        def step(state, params, action, rng):
            return 0.0, False

        env = shmvec.CompiledEnv(
            reset, step, observation_space=spaces.Box(0, 1), action_space=spaces.Discrete(2), state={"x": 0.0}
        )
        with shmvec.Pool([env] * 2, num_workers=helpers.WORKERS) as pool:
            print(pool.reset().obs[0, 0], *(len(loop.stats.cache_hits) for loop in env._loops[:2]))
    """
    environ = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}

    def run(start, workers):
        helpers = f"import numba, numpy\nWORKERS = {workers}\n"
        helpers += f"@numba.njit\ndef start(): return numpy.full(1, {start})[0]"  # It allocates.
        (tmp_path / "helpers.py").write_text(helpers)
        return run_script(script, tmp_path, env=environ).split()

    assert run(1.5, workers=1) == ["1.5", "1", "1"]  # The parent finds what its worker compiled.
    assert run(2.5, workers=0) == ["2.5", "0", "1"]
