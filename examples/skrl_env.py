"""A skrl multi-agent wrapper on shmvec, and a short run of skrl's MAPPO on it. It needs skrl and mpe2.

Copy this file and use `SkrlMultiAgentEnv` in place of `wrap_env`, or run it:

    python examples/skrl_env.py
"""

import argparse
import time
from contextlib import closing, suppress
from typing import Any

import torch
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from skrl import config
from skrl.envs.wrappers.torch import MultiAgentEnvWrapper
from skrl.memories.torch import RandomMemory
from skrl.multi_agents.torch.mappo import MAPPO
from skrl.resources.preprocessors.torch import RunningStandardScaler
from skrl.trainers.torch import SequentialTrainer
from skrl.utils import set_seed
from skrl.utils.model_instantiators.torch import categorical_model, deterministic_model
from skrl.utils.spaces.torch import (
    flatten_tensorized_space,
    tensorize_space,
    unflatten_tensorized_space,
    untensorize_space,
)

import shmvec


class SkrlMultiAgentEnv(MultiAgentEnvWrapper):
    """N PettingZoo parallel envs for skrl's trainers, with `{agent: tensor[N, size]}` in and out.

    The first `reset` gives env i skrl's seed plus i. An env is reset in the step that ends its last agent,
    unless N is 1: skrl's trainers reset a single env themselves. Where an agent has left or has yet to join,
    it observes zeros and counts as terminated, so that no value is bootstrapped through those steps.

    Infos, and members such as `alive`, `call`, `get_attr` and `set_attr`, are `shmvec.MultiAgentVecEnv`'s.

    Infos go by agent, so skrl does not log `infos["episode"]`. With several envs, `time_limit_bootstrap`
    takes the value of the next episode's start.

    Args:
        env_fns: A function for each env, which builds a `ParallelEnv` in a worker.
        device: Where the tensors are; by default skrl's device.
        **options: `num_workers`, `max_restarts` and the other options of `shmvec.MultiAgentVecEnv`.
    """

    def __init__(self, env_fns, *, device=None, **options):
        mode: Any = "NextStep" if len(env_fns) == 1 else "SameStep"
        super().__init__(shmvec.MultiAgentVecEnv(env_fns, autoreset_mode=mode, **options))
        self._device, self._seed = config.torch.parse_device(device), config.torch.key
        self._state_space = None
        with suppress(AttributeError):
            [self._state_space] = self._env.get_attr("state_space", env_ids=0)

    @property
    def agents(self):
        """Those that are alive in any env."""
        return [agent for agent, alive in self._env.alive.items() if alive.any()]

    @property
    def observation_spaces(self):
        return {agent: self._env.single_observation_space(agent) for agent in self.possible_agents}

    @property
    def action_spaces(self):
        return {agent: self._env.single_action_space(agent) for agent in self.possible_agents}

    @property
    def state_spaces(self):
        return dict.fromkeys(self.possible_agents, self._state_space)

    def reset(self):
        obs, infos = self._env.reset(seed=self._seed)
        self._seed = None
        return self._observations(obs), infos

    def step(self, actions):
        """Rewards are float32 [N, 1] and flags bool [N, 1], for each agent."""
        acted = self._env.alive
        obs, rewards, terminated, truncated, infos = self._env.step(
            {
                agent: _arrays(space, unflatten_tensorized_space(space, actions[agent]))
                for agent, space in self.action_spaces.items()
            }
        )
        terminated = {agent: flags | ~acted[agent] for agent, flags in terminated.items()}
        return (
            self._observations(obs),
            self._columns(rewards, torch.float32),
            self._columns(terminated, torch.bool),
            self._columns(truncated, torch.bool),
            infos,
        )

    def state(self):
        """The same global states [N, size] for every agent; None if the envs have no `state_space`."""
        if (space := self._state_space) is None:
            return dict.fromkeys(self.possible_agents)
        states = self._env.state()
        if isinstance(states, tuple):  # They are not arrays, and come one by one.
            batch: Any = create_empty_array(space, self.num_envs)
            states = concatenate(space, states, batch)
        return dict.fromkeys(self.possible_agents, self._flat(space, states))

    def render(self, *args, **kwargs):
        """A list with what each env's `render` returns."""
        return self._env.call("render", *args, **kwargs)

    def close(self):
        self._env.close()

    def _observations(self, obs):
        return {agent: self._flat(space, obs[agent]) for agent, space in self.observation_spaces.items()}

    def _flat(self, space, batch):
        tensors = tensorize_space(space, batch, device=self.device)
        return flatten_tensorized_space(tensors).reshape(self.num_envs, -1)

    def _columns(self, by_agent, dtype):
        return {a: torch.as_tensor(x[:, None], dtype=dtype, device=self.device) for a, x in by_agent.items()}


def _arrays(space, tensors):
    """A batch in the space's own dtypes and shapes. skrl would give a Discrete one as [N, 1]."""
    if isinstance(space, spaces.Dict):
        return {key: _arrays(part, tensors[key]) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map(_arrays, space, tensors))
    return untensorize_space(space, tensors, squeeze_batch_dimension=False).reshape(-1, *space.shape)


def mappo(env, out):
    """Each agent has its own policy, and its own critic of the global state."""
    models = {}
    for agent in env.possible_agents:
        shared = {
            "observation_space": env.observation_space(agent),
            "state_space": env.state_space(agent),
            "action_space": env.action_space(agent),
            "device": env.device,
        }
        mlp = {"name": "mlp", "layers": [64, 64], "activations": "relu"}
        models[agent] = {
            "policy": categorical_model(
                network=[mlp | {"input": "OBSERVATIONS"}], output="ACTIONS", **shared
            ),
            "value": deterministic_model(network=[mlp | {"input": "STATES"}], output="ONE", **shared),
        }
    memories = {a: RandomMemory(memory_size=25, num_envs=env.num_envs, device=env.device) for a in models}
    settings = {
        "rollouts": 25,
        "learning_epochs": 4,
        "discount_factor": 0.85,
        "gae_lambda": 0.8,
        "value_preprocessor": RunningStandardScaler,
        "value_preprocessor_kwargs": {"size": 1, "device": env.device},
        "experiment": {"directory": out, "write_interval": 25, "checkpoint_interval": 0},
    }
    for unused in "learning_rate_scheduler", "observation_preprocessor", "state_preprocessor":
        settings[f"{unused}_kwargs"] = {agent: {} for agent in models}  # skrl 2.1 refuses its own default.
    return MAPPO(
        possible_agents=env.possible_agents,
        models=models,
        memories=memories,
        observation_spaces=env.observation_spaces,
        state_spaces=env.state_spaces,
        action_spaces=env.action_spaces,
        device=env.device,
        cfg=settings,
    )


def train(env, steps, out):
    team = mappo(env, out)
    settings = {"timesteps": steps, "headless": True, "close_environment_at_exit": False}
    SequentialTrainer(env=env, agents=team, cfg=settings).train()
    return team


def main(argv=None):
    from mpe2 import simple_speaker_listener_v4

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", default=time.strftime("runs/skrl-%Y%m%d-%H%M%S"), help="the log's folder")
    parser.add_argument("--steps", type=int, default=1500, help="of each env (default: 1500)")
    parser.add_argument("--num-envs", type=int, default=16, help="(default: 16)")
    parser.add_argument("--num-workers", type=int, help="by default, one for each core")
    args = parser.parse_args(argv)
    set_seed(0)
    torch.set_num_threads(1)  # A network this small gains nothing from more, and the workers need the cores.

    env_fns = [simple_speaker_listener_v4.parallel_env] * args.num_envs
    with closing(SkrlMultiAgentEnv(env_fns, num_workers=args.num_workers)) as env:
        train(env, args.steps, args.out)
    print(f"tensorboard --logdir {args.out} shows the returns")


if __name__ == "__main__":
    main()
