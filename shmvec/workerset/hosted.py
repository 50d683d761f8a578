"""The far side of a `RemoteWorker`: what runs in its process, on either backend."""

import dataclasses
import functools
import pickle
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from shmvec.pickling.packing import Unpacker
from shmvec.policy.randomness import derive_seed
from shmvec.policy.sync import Receiver, Update
from shmvec.workers.session import BlockBroken
from shmvec.workerset.backends import load_enclosed
from shmvec.workerset.filters import Statistics
from shmvec.workerset.metrics import Metrics
from shmvec.workerset.settings import Place, Spaces
from shmvec.workerset.streams import reseed_built, reseed_copy
from shmvec.workerset.worker import Worker

#: By policy id, in the order in which the call encloses what they have stored.
Updates = Mapping[Hashable, Update]


class CallResult(NamedTuple):
    """What a call returned, and what the worker has sampled and installed since its last."""

    result: Any
    news: Metrics
    steps: int
    installs: int


class _Hosted:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.receivers = {policy_id: Receiver() for policy_id in worker.policies}
        self.installs = self.steps_told = 0

    def install(self, session: Any, updates: Updates) -> None:
        for index, (policy_id, update) in enumerate(updates.items()):
            load = functools.partial(load_enclosed, session.descriptors, index)
            if self.receivers[policy_id].write(self.worker.policies[policy_id], update, load):
                self.worker.weights_versions[policy_id] = update.version
                self.installs += 1


def build(session: Any, sealed_settings: bytes, place: Place) -> tuple[Spaces, set[str]]:
    """Returns the spaces of the policies, and the names of the accelerated classes."""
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
    return worker._spaces, worker._accelerated


def rebuild(session: Any, sealed_settings: bytes, place: Place, generation: int, updates: Updates) -> None:
    """Set up a replacement. If that fails, so has the replacement."""
    try:
        build(session, sealed_settings, dataclasses.replace(place, generation=generation, validates=False))
        session.block.target.install(session, updates)
    except Exception as error:
        raise BlockBroken({0: error}) from None


def run(
    session: Any,
    updates: Updates,
    statistics: Statistics,
    method: Callable[..., Any] | None,
    args: Sequence[Any],
) -> CallResult:
    """Take on new weights and the merged filter, and then call `method(worker, *args)`."""
    hosted: _Hosted = session.block.target
    hosted.install(session, updates)
    worker = hosted.worker
    worker._metrics.filters.statistics = statistics
    result = None if method is None else method(worker, *args)
    steps, count = worker._steps - hosted.steps_told, hosted.installs
    hosted.steps_told, hosted.installs = worker._steps, 0
    return CallResult(result, worker._metrics.take_news(), steps, count)
