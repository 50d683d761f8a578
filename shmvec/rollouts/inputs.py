"""What a builder is given: the collector's settings, where the envs stand, and where their infos come."""

import secrets
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from shmvec.buffers.columns import array_leaves
from shmvec.buffers.records import RecordReader
from shmvec.buffers.schema import Schema
from shmvec.buffers.tree import Array, Tree
from shmvec.policy.randomness import derive_seed
from shmvec.rollouts.agents import Agents
from shmvec.rollouts.device import Device
from shmvec.rollouts.infos import Forms
from shmvec.rollouts.returns import Episodes
from shmvec.stepping.stepper import Stepper


class Settings(NamedTuple):
    obs: Tree
    actions: Tree
    info_keys: tuple[Any, ...]
    frame_stack: int | None
    device: Device | None
    agents: Agents | None

    def checked(self) -> "Settings":
        if self.frame_stack and self.agents:
            raise ValueError(
                "frame_stack cannot be used with multi-agent envs, whose agents begin and end at different "
                "steps; stack each agent's observations in a wrapper"
            )
        for leaf in self.obs.leaves if self.frame_stack else ():
            if leaf.dtype is None:
                raise ValueError(f"frame_stack needs observations of a fixed size, but {leaf.name} has none")
        return self


class Start(NamedTuple):
    """Where the envs stand between two rollouts. Nothing in it is shared with the caller."""

    obs: list[Array]  #: [N, ...] for each leaf, raw.
    earlier: list[Array]  #: With `frame_stack`, [N, k - 1, ...] for each leaf: the frames before those.
    episodes: Episodes  #: The running ones.
    discounted: Array  #: Their discounted returns, for the normaliser.
    was_reset: bool  #: If so, the normaliser has not counted `obs` yet.
    info_forms: Forms
    seed: int  #: For copies of the policy in workers.

    @classmethod
    def after_reset(cls, settings: Settings, count: int, obs: Any, seed: Any) -> "Start":
        columns = array_leaves(settings.obs, obs)
        frames = settings.frame_stack
        earlier = [column[:, None].repeat(frames - 1, axis=1) for column in columns] if frames else []
        shape = (count, len(settings.agents.names)) if settings.agents else (count,)
        episodes = Episodes(np.zeros(shape), np.zeros(count, np.int64))
        seed = secrets.randbits(64) if seed is None else derive_seed(np.asarray(seed).tolist())
        return cls(columns, earlier, episodes, np.zeros(shape), True, {}, seed)

    def for_rewards(self, shape: tuple[int, ...]) -> "Start":
        """With returns of this shape. Only the first reward shows it, and until then they are all zero."""
        if self.discounted.shape == shape:
            return self
        return self._replace(
            episodes=self.episodes._replace(returns=np.zeros(shape)), discounted=np.zeros(shape)
        )

    def of(self, envs: slice) -> "Start":
        episodes = Episodes(self.episodes.returns[envs], self.episodes.lengths[envs])
        obs, earlier = ([column[envs] for column in columns] for columns in (self.obs, self.earlier))
        return self._replace(obs=obs, earlier=earlier, episodes=episodes, discounted=self.discounted[envs])


class Source(NamedTuple):
    """The results of each env's last step that are not in the ring."""

    info: RecordReader
    final_info: RecordReader
    final_obs: RecordReader
    pickled_obs: Mapping[int, Array]  #: For each leaf of no fixed size, objects [N].
    schemas: Mapping[int, Schema]  #: Of all that the envs have written to the three tables so far.
    may_have_restarts: Callable[[], Any]
    first_env: int = 0  #: The env in row 0, for errors.
    read_rewards: Callable[[Array], Array] = np.copy  #: Copies rewards out of a ring.

    @classmethod
    def of(cls, stepper: Stepper) -> "Source":
        reader, group = stepper.reader, stepper.group
        tables = reader.tables.info, reader.tables.final_info, reader.tables.final_obs
        source = cls(
            *tables, reader.pickled_obs, group.schemas, lambda: group.may_report_restarts or group.restarts()
        )
        return source._replace(read_rewards=reader.vector_rewards.read) if reader.vector_rewards else source
