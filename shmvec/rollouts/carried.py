"""What a collector carries from one rollout to the next, in the form that `state_dict` stores."""

from typing import TYPE_CHECKING, Any, NamedTuple

from shmvec.errors import UsageError
from shmvec.rollouts.inputs import Settings, Start
from shmvec.rollouts.returns import Episodes

if TYPE_CHECKING:
    from shmvec.rollouts.normalizer import Normalizer


class Carried(NamedTuple):
    start: Start
    infos: list[Any]  #: For each env, the info that came with its observation.
    may_have_restarts: bool
    normalizer: "Normalizer | None"

    def as_dict(self, settings: Settings) -> dict[str, Any]:
        return {
            "frame_stack": settings.frame_stack,
            "info_keys": settings.info_keys,
            "start": self.start._asdict() | {"episodes": tuple(self.start.episodes)},
            "infos": self.infos,
            "may_have_restarts": self.may_have_restarts,
            "normalizer": self.normalizer and self.normalizer.state_dict(),
        }

    @classmethod
    def from_dict(cls, saved: dict[str, Any] | None, settings: Settings, normalizes: bool) -> "Carried":
        """Raises unless a collector with these settings can go on from there."""
        if saved is None:
            raise UsageError(
                "the state is not a RolloutCollector's, so it lacks the observations and the running episodes"
            )
        if saved["frame_stack"] != settings.frame_stack:
            raise UsageError(
                f"the state was saved with frame_stack={saved['frame_stack']}, but this collector has "
                f"{settings.frame_stack}; build both with the same"
            )
        if normalizes and saved["normalizer"] is None:
            raise UsageError(
                "the state was saved without a normaliser, but this collector has one; set its normalizer to "
                "None while you load"
            )
        normalizer = None
        if saved["normalizer"] is not None:
            from shmvec.rollouts.normalizer import Normalizer  # It loads numba.

            normalizer = Normalizer.from_state_dict(saved["normalizer"])
        start = Start(**saved["start"] | {"episodes": Episodes(*saved["start"]["episodes"])})
        if saved["info_keys"] != settings.info_keys:
            start = start._replace(info_forms={})
        return cls(start, saved["infos"], saved["may_have_restarts"], normalizer)
