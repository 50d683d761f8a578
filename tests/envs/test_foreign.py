"""The spaces of other libraries."""

import dm_env
import numpy as np
import pytest
from dm_env import specs

from shmvec import ShmVectorEnv


@pytest.mark.parametrize(("count", "dtype"), [(3, np.int32), (3, np.int64), (255, np.uint8)])
def test_a_discrete_array_keeps_its_dtype(count, dtype):
    spec = specs.DiscreteArray(count, dtype)

    class Echo(dm_env.Environment):
        def observation_spec(self):
            return {"last": spec}

        def action_spec(self):
            return spec

        def reset(self):
            return dm_env.restart({"last": spec.generate_value()})

        def step(self, action):
            return dm_env.transition(0.0, {"last": spec.validate(action)})

    with ShmVectorEnv([Echo] * 2, num_workers=0) as envs:
        assert (envs.single_action_space.n, envs.single_action_space.dtype) == (count, dtype)
        envs.reset()
        envs.step(envs.action_space.sample())
        last = envs.step(np.array([0, count - 1], dtype))[0]["last"]
    assert (last.dtype, last.tolist()) == (dtype, [0, count - 1])
