"""What sampling leaves besides fragments: finished episodes, and the statistics of observations."""

import dataclasses
from collections import deque
from collections.abc import Hashable
from typing import Any

from shmvec.collect.workers.filters import Filters

KEPT_EPISODES = 10_000


@dataclasses.dataclass
class EpisodeRecord:
    """An episode as callbacks and `finished_episodes` show it. Rewards are the env's own, never clipped."""

    id: int
    worker_index: int
    vector_index: int
    length: int = 0  #: In env steps.
    agent_rewards: dict[Hashable, float] = dataclasses.field(default_factory=dict)
    info: dict[Any, Any] = dataclasses.field(default_factory=dict)  #: That of the latest step.
    user_data: dict[Any, Any] = dataclasses.field(default_factory=dict)  #: For callbacks to fill.

    @property
    def total_reward(self) -> float:
        return sum(self.agent_rewards.values())


class Metrics:
    """A remote worker hands in what is new in its own with each sample. The local worker's is the total."""

    def __init__(self) -> None:
        self.episodes: deque[EpisodeRecord] = deque(maxlen=KEPT_EPISODES)
        self.filters = Filters()

    def take_news(self) -> "Metrics":
        news = Metrics()
        news.episodes, self.episodes = self.episodes, news.episodes
        news.filters = self.filters.take_news()
        return news
