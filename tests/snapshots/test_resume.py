"""A pool that is saved at any step goes on alike in a new pool with another worker count."""

import contextlib
import copy
import functools
import pickle

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import shmvec
from tests.snapshots.pool_envs import minigrid, normalized, plain, pong, spread
from tests.support import assert_same

COUNT = 3
MODES = "SameStep", "NextStep", "Disabled"


FACTORIES = {
    "plain": plain,
    "classic control": functools.partial(gym.make, "CartPole-v1"),
    "wrapped classic control": functools.partial(normalized, "Pendulum-v1"),
    "toy text": functools.partial(gym.make, "FrozenLake-v1"),
    "mujoco": functools.partial(normalized, "Hopper-v5"),
    "atari": pong,
    "minigrid": minigrid,
    "compiled": shmvec.CompiledEnv.builtin("shmvec/CartPole-v1"),
}


def random_actions(space, seed):
    space = copy.deepcopy(space)
    space.seed(seed)
    if isinstance(space, gym.spaces.Box):  # ClipAction's has no bounds.
        return lambda: space.np_random.uniform(-1, 1, (COUNT, *space.shape))
    return lambda: np.array([space.sample() for _ in range(COUNT)])


def advance(pool, actions):
    """One step, after the resets that are the caller's job. `pool.ended` is the caller's own state."""
    results = []
    if pool.autoreset_mode == "Disabled" and len(pool.ended):
        results.append(pool.reset(env_ids=pool.ended))
    results.append(batch := pool.step(actions))
    pool.ended = np.flatnonzero(batch.terminated | batch.truncated)
    return results


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", FACTORIES)
def test_a_new_pool_gives_the_same_next_200_steps(name, mode):
    # Each mode saves with another worker count, and loads with or without acceleration.
    saving, loading = {"SameStep": (2, 0), "NextStep": (0, 3), "Disabled": (0, 1)}[mode]
    make = functools.partial(shmvec.Pool, [FACTORIES[name]] * COUNT, autoreset_mode=mode)
    with (
        make(num_workers=saving) as first,
        make(num_workers=loading, accelerate=mode != "Disabled") as second,
    ):

        @settings(max_examples=1 if name == "atari" else 3)
        @given(seed=st.integers(0, 1000), steps=st.integers(0, 60), at_an_end=st.booleans())
        @example(seed=1, steps=1, at_an_end=True)
        def check(seed, steps, at_an_end):
            draw, first.ended = random_actions(first.action_space, seed), ()
            first.reset(seed)
            for _ in range(steps):
                advance(first, draw())
            while at_an_end and not len(first.ended):
                advance(first, draw())
            second.load_state_dict(pickle.loads(pickle.dumps(first.state_dict())))
            second.ended = first.ended
            for _ in range(200):
                actions = draw()
                assert_same(advance(second, actions), advance(first, actions))

        check()


@pytest.mark.parametrize("mode", MODES[:2])
def test_multi_agent_envs_give_the_same_next_200_steps(mode):
    with contextlib.ExitStack() as stack:
        first, second = (
            stack.enter_context(
                shmvec.MultiAgentVecEnv([spread] * COUNT, autoreset_mode=mode, num_workers=workers)
            )
            for workers in (0, 2)
        )

        @settings(max_examples=2)
        @given(seed=st.integers(0, 1000), steps=st.integers(0, 30))
        @example(seed=1, steps=12)
        def check(seed, steps):
            draw = random_actions(gym.spaces.Discrete(5), seed)
            first.reset(seed)
            first.state()
            for _ in range(steps):
                first.step({agent: draw() for agent in first.possible_agents})
            second.load_state_dict(first.state_dict())
            for _ in range(200):
                assert_same(*[(envs.alive, envs.state(final=True)) for envs in (second, first)])
                actions = {agent: draw() for agent in first.possible_agents}
                assert_same(second.step(actions), first.step(actions))

        check()
