"""What sampling leaves besides fragments: finished episodes, and the statistics of observations."""

import dataclasses
from collections import deque
from collections.abc import Hashable
from typing import Any

from shmvec.workerset.filters import Filters

KEPT_EPISODES = 10_000


@dataclasses.dataclass
class EpisodeRecord:
    """An episode, as the callbacks of a `WorkerSet` and its `finished_episodes` get it.

    Attributes:
        id: The value that its steps have in `Fragment.episode_ids`.
        worker_index, vector_index: The worker, and the env among that worker's.
        length: Env steps so far.
        agent_rewards: The sum of each agent's rewards, never clipped. A single-agent env has the agent None.
        info: That of the latest step.
        user_data: A dict for callbacks to fill. It comes back with the record, so it must be picklable.
        policy_mapping: With an `episode_mapping_fn`, the id of each agent's policy; else empty.
    """

    id: int
    worker_index: int
    vector_index: int
    length: int = 0
    agent_rewards: dict[Hashable, float] = dataclasses.field(default_factory=dict)
    info: dict[Any, Any] = dataclasses.field(default_factory=dict)
    user_data: dict[Any, Any] = dataclasses.field(default_factory=dict)
    policy_mapping: dict[Hashable, Hashable] = dataclasses.field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"policy_mapping": {}} | state)  # Release 0.1.0 pickled none.

    @property
    def total_reward(self) -> float:
        """The sum of all agents' rewards, never clipped."""
        return sum(self.agent_rewards.values())


class Metrics:
    """Finished episodes and filter statistics. Remote workers send theirs with each call's result, and the
    local worker's instance holds the total.
    """

    def __init__(self) -> None:
        self.episodes: deque[EpisodeRecord] = deque(maxlen=KEPT_EPISODES)
        self.filters = Filters()

    def take_episodes(self) -> list[EpisodeRecord]:
        empty: deque[EpisodeRecord] = deque(maxlen=KEPT_EPISODES)
        episodes, self.episodes = [*self.episodes], empty  # No call, so no interrupt, comes between these.
        return episodes

    def take_news(self) -> "Metrics":
        """Remove and return what has been added since the last call."""
        news = Metrics()
        news.episodes, self.episodes = self.episodes, news.episodes
        news.filters = self.filters.take_news()
        return news
