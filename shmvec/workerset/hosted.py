"""The far side of a `RemoteWorker`: what runs in its process, on either backend."""

import dataclasses
import pickle
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from shmvec.pickling.packing import Unpacker
from shmvec.policy.randomness import derive_seed
from shmvec.policy.scalar_state import ScalarState
from shmvec.policy.updates import apply_scalars
from shmvec.workers.session import BlockBroken
from shmvec.workerset.backends import Loader
from shmvec.workerset.filters import Statistics
from shmvec.workerset.metrics import Metrics
from shmvec.workerset.settings import Place, Spaces
from shmvec.workerset.streams import reseed_built, reseed_copy
from shmvec.workerset.worker import Worker


class Install(NamedTuple):
    """One policy's weights, as they travel with a call."""

    policy_id: Hashable
    serial: int  #: A worker skips weights that are no newer than its own.
    version: int
    scalars: ScalarState
    load: Loader


class CallResult(NamedTuple):
    """What a call returned, and what the worker has sampled and installed since its last."""

    result: Any
    news: Metrics
    steps: int
    installs: int


class _Hosted:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.installed: dict[Hashable, Install] = {}
        self.installs = self.steps_told = 0

    def install(self, session: Any, installs: Sequence[Install]) -> None:
        for new in installs:
            if (last := self.installed.get(new.policy_id)) is None or new.serial > last.serial:
                self.worker.set_weights({new.policy_id: new.load(session)}, new.version)
                # Only what has changed, so that a number that the user set on this one worker stays.
                known = {} if last is None else last.scalars
                changed = dict(item for item in new.scalars.items() if item not in known.items())
                apply_scalars(self.worker.policies[new.policy_id], changed)
                self.installed[new.policy_id] = new
                self.installs += 1


def build(session: Any, sealed_settings: bytes, place: Place) -> Spaces:
    resident = session.block
    with session.starting():
        packed, arrays = pickle.loads(sealed_settings)
        settings = Unpacker(sealed_settings, arrays, []).unpack(packed, into_main=True)
        resident.after_imports()
        identity = settings.seed, place.index, place.generation
        reseed_copy(settings.policies, derive_seed(*identity, "policies"))
        worker = Worker(settings, place, Metrics(), beat=session.beat, starting=session.starting)
        resident.target, resident.on_close = _Hosted(worker), worker._close_envs
        reseed_built([*worker.policies.values()], derive_seed(*identity, "built"))
    if not place.generation:
        resident.report_settings()
    return worker._spaces


def rebuild(
    session: Any, sealed_settings: bytes, place: Place, generation: int, installs: Sequence[Install]
) -> None:
    """Set up a replacement. If that fails, so has the replacement."""
    try:
        build(session, sealed_settings, dataclasses.replace(place, generation=generation, validates=False))
        session.block.target.install(session, installs)
    except Exception as error:
        raise BlockBroken({0: error}) from None


def run(
    session: Any,
    installs: Sequence[Install],
    statistics: Statistics,
    method: Callable[..., Any] | None,
    args: Sequence[Any],
) -> CallResult:
    """Take on new weights and the merged filter, and then call `method(worker, *args)`."""
    hosted: _Hosted = session.block.target
    hosted.install(session, installs)
    worker = hosted.worker
    worker._metrics.filters.statistics = statistics
    result = None if method is None else method(worker, *args)
    steps, count = worker._steps - hosted.steps_told, hosted.installs
    hosted.steps_told, hosted.installs = worker._steps, 0
    return CallResult(result, worker._metrics.take_news(), steps, count)
