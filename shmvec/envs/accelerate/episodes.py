"""Gymnasium's `RecordEpisodeStatistics`, and the time limit and checks that `gymnasium.make` adds."""

from typing import Any

from shmvec.envs.accelerate.known import Known, accelerates
from shmvec.envs.accelerate.methods import Methods, finish_step
from shmvec.envs.accelerate.ufuncs import FLAGS

_STEPS = ["step", "gymnasium.core:Wrapper.step"]

ORDER = Known("gymnasium.wrappers.common:OrderEnforcing", _STEPS, ["8f7721bc8d75"])
LIMIT = Known("gymnasium.wrappers.common:TimeLimit", ["step"], ["c380e3a27129"])
CHECKER = Known("gymnasium.wrappers.common:PassiveEnvChecker", ["step"], ["1a7b56dcc4f9"])
OLD_LIMIT = Known("gymnasium.wrappers.time_limit:TimeLimit", ["step"], ["804d676bad12"])
OLD_ORDER = Known("gymnasium.wrappers.order_enforcing:OrderEnforcing", ["step"], ["334cef96abba"])
OLD_CHECKER = Known("gymnasium.wrappers.env_checker:PassiveEnvChecker", ["step"], ["53d700dae02d"])
STATISTICS = Known("gymnasium.wrappers.common:RecordEpisodeStatistics", _STEPS, ["5c95a031ff6d"])
OLD_STATISTICS = Known(
    "gymnasium.wrappers.record_episode_statistics:RecordEpisodeStatistics", ["step"], ["07ad2fe154b6"]
)


@accelerates(LIMIT, OLD_LIMIT)
def _time_limit(layer: Any, beneath: list[Any], above: list[Any]) -> Methods | None:
    """Steps the env itself, once the two checks between them do nothing more than pass a step on."""
    if not _starts_as_made([layer, *beneath]):
        return None
    order, checker = beneath[:2]

    def step(self: Any, action: Any) -> Any:
        of_order, of_checker = order.__dict__, checker.__dict__
        if not (
            self.env is order
            and of_order["env"] is checker
            and of_order["_has_reset"]
            and of_checker["checked_step"] is of_checker.get("checked_data_reuse", True) is True
            and "step" not in of_order
            and "step" not in of_checker
        ):
            return type(self).step(self, action)
        obs, reward, terminated, truncated, info = of_checker["env"].step(action)
        self._elapsed_steps += 1
        return (
            obs,
            reward,
            terminated,
            True if self._elapsed_steps >= self._max_episode_steps else truncated,
            info,
        )

    return {"step": step}


@accelerates(ORDER, OLD_ORDER)
def _order_enforcing(layer: Any, beneath: list[Any], above: list[Any]) -> Methods | None:
    return {} if _starts_as_made([*above[:1], layer, *beneath]) else None


@accelerates(CHECKER, OLD_CHECKER)
def _passive_checker(layer: Any, beneath: list[Any], above: list[Any]) -> Methods | None:
    return {} if _starts_as_made([*above[:2][::-1], layer, *beneath]) else None


def _starts_as_made(stack: list[Any]) -> bool:
    """Whether its first layers are the three wrappers of `gymnasium.make`."""
    versions = (LIMIT, ORDER, CHECKER), (OLD_LIMIT, OLD_ORDER, OLD_CHECKER)
    return len(stack) > 3 and any(all(map(Known.matches, version, stack)) for version in versions)


@accelerates(STATISTICS)
def _statistics(layer: Any, beneath: list[Any], above: list[Any]) -> Methods:
    def step(self: Any, action: Any) -> Any:
        obs, reward, terminated, truncated, info = result = self.env.step(action)
        if terminated is not False or truncated is not False:
            return finish_step(self, action, result)
        self.episode_returns += reward
        self.episode_lengths += 1
        return obs, reward, False, False, info

    return {"step": step}


@accelerates(OLD_STATISTICS)
def _old_statistics(layer: Any, beneath: list[Any], above: list[Any]) -> Methods:
    def step(self: Any, action: Any) -> Any:
        obs, reward, terminated, truncated, info = result = self.env.step(action)
        plain = type(terminated) in FLAGS and type(truncated) in FLAGS and type(info) is dict
        if not plain or terminated or truncated:
            return finish_step(self, action, result)
        self.episode_returns += reward
        self.episode_lengths += 1
        return obs, reward, terminated, truncated, info

    return {"step": step}
