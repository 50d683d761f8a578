from contextlib import closing

import numpy as np
import torch
from gymnasium import spaces
from mpe2 import simple_speaker_listener_v4
from skrl import config
from skrl.envs.wrappers.torch import wrap_env
from skrl.utils import set_seed

from examples import skrl_env
from examples.skrl_env import SkrlMultiAgentEnv
from tests.examples.logs import scalars
from tests.support import eventually
from tests.vector.agent_envs import Relay


class Nested:
    """Every kind of space that skrl takes. Each agent observes its last action."""

    possible_agents = ["b", "a"]
    state_space = spaces.Dict(t=spaces.Discrete(9), x=spaces.Box(0, 1, (2,)))
    observation_spaces = action_spaces = {
        "a": spaces.Dict(pick=spaces.Discrete(3), push=spaces.Box(-9, 9, (2, 1))),
        "b": spaces.Tuple([spaces.MultiDiscrete([3, 3]), spaces.Discrete(3)]),
    }
    observation_space, action_space = observation_spaces.get, action_spaces.get

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.agents, self.t, self.x = ["b", "a"], 0, self.rng.random(2, np.float32)
        return {"a": {"pick": 0, "push": self.x[:, None]}, "b": (np.zeros(2, int), 0)}, {}

    def step(self, actions):
        assert all(actions[agent] in space for agent, space in self.action_spaces.items())
        self.t += 1
        self.agents = self.agents if self.t < 3 else []
        rewards = {"a": self.rng.random(), "b": self.t}
        return actions, rewards, {"a": self.t == 3, "b": False}, {"a": False, "b": self.t == 3}, {}

    def state(self):
        return {"t": self.t, "x": self.x}

    def render(self, scale=1):
        return scale * self.t


def assert_rows(got, wants):
    assert got.keys() == wants[0].keys()
    for agent, rows in got.items():
        torch.testing.assert_close(rows, torch.cat([want[agent] for want in wants]), rtol=0, atol=0)


def test_equals_skrls_own_wrapper_of_each_env():
    serial = []
    for seed in 7, 8, 9:
        config.torch.key = seed
        serial.append(wrap_env(Nested(), wrapper="pettingzoo", verbose=False))
    config.torch.key = 7
    with closing(SkrlMultiAgentEnv([Nested] * 3, num_workers=0)) as envs:
        assert_rows(envs.reset()[0], [env.reset()[0] for env in serial])
        for name in "observation_spaces", "action_spaces", "state_spaces", "agents", "num_agents", "device":
            assert getattr(envs, name) == getattr(serial[0], name)
        for _ in range(7):
            actions = {agent: torch.randint(3, (3, 3)).float() for agent in envs.agents}
            got = envs.step(actions)
            wants = [env.step({a: x[i : i + 1] for a, x in actions.items()}) for i, env in enumerate(serial)]
            for part in 1, 2, 3:
                assert_rows(got[part], [want[part] for want in wants])
            obs = [want[0] if env.agents else env.reset()[0] for env, want in zip(serial, wants, strict=True)]
            assert_rows(got[0], obs)
            assert_rows(envs.state(), [env.state() for env in serial])
        assert envs.render(scale=5) == [5, 5, 5]
        assert_rows(envs.reset()[0], [env.reset()[0] for env in serial])  # Only the first reset seeds.


def test_absent_agents_count_as_terminated_and_an_env_may_lack_a_state():
    with closing(SkrlMultiAgentEnv([Relay] * 2, num_workers=1)) as envs:
        envs.reset()
        assert envs.state() == envs.state_spaces == dict.fromkeys("bac")
        actions = {agent: torch.ones(2, 1) for agent in "abc"}
        steps = [envs.step(actions) for _ in range(6)]
    terminated = {agent: [int(step[2][agent][0]) for step in steps] for agent in "abc"}
    assert terminated == {"a": [0, 0, 0, 0, 0, 0], "b": [0, 1, 1, 1, 1, 0], "c": [1, 1, 1, 0, 0, 1]}
    assert not steps[2][0]["b"].any()


def test_mappo_learns_the_same_weights_from_one_env_as_with_skrls_own_wrapper(tmp_path):
    def weights(make):
        set_seed(3)
        with closing(make(simple_speaker_listener_v4.parallel_env)) as env:
            team = skrl_env.train(env, 50, str(tmp_path))
        return {agent: {k: m.state_dict() for k, m in own.items()} for agent, own in team.models.items()}

    ours = weights(lambda env_fn: SkrlMultiAgentEnv([env_fn], num_workers=0))
    theirs = weights(lambda env_fn: wrap_env(env_fn(), wrapper="pettingzoo"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_main_trains(tmp_path):
    skrl_env.main([f"--out={tmp_path}", "--steps=50", "--num-envs=2", "--num-workers=0"])
    [run] = tmp_path.iterdir()
    # skrl leaves its log open, and a thread writes it.
    assert eventually(lambda: scalars(run).get("Episode / Total timesteps (mean)") == {25: 25, 50: 25})
