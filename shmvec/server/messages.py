"""The messages that a trainer may send to a server's workers, and what handles each on this side.

No code crosses between the two environments. Where a pool would send a function, a trainer sends the name of
a message. The names and what each carries are the protocol; the handlers may be moved and renamed.
"""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

from shmvec._version import __version__
from shmvec.errors import ShmvecError

#: To change what a released message carries, add one with a new name: an older server then says that it
#: lacks it. Handlers are imported when first needed, so that a worker loads only what its trainer uses.
HANDLERS = {
    "configure": "shmvec.workers.session:Session.configure",
    "allow_vector_rewards": "shmvec.workers.session:Session.allow_vector_rewards",
    "add_ring": "shmvec.workers.session:Session.add_ring",
    "drop_ring": "shmvec.workers.session:Session.drop_ring",
    "restore": "shmvec.workers.session:Session.restore",
    "set_relays": "shmvec.workers.session:Session.set_relays",
    "keep_options": "shmvec.workers.session:Session.keep_options",
    "apply": "shmvec.workers.session:Session.apply",
    "enable_rebuilds": "shmvec.workers.rebuilds:enable",
    "apply_and_keep": "shmvec.workers.rebuilds:apply_and_keep",
    "save": "shmvec.workers.saving:save",
    "check_states": "shmvec.workers.saving:check",
    "load": "shmvec.workers.saving:load",
    "save_generators": "shmvec.workers.saving:save_generators",
    "load_generators": "shmvec.workers.saving:load_generators",
    "hand_over": "shmvec.workers.saving:hand_over",
    "take_over": "shmvec.workers.saving:take_over",
    "beat": "shmvec.workers.session:Session.beat",
    "steps_in_turn": "shmvec.workers.session:Session.steps_in_turn",
    "get": "shmvec.envs.access:get",
    "has": "shmvec.envs.access:has",
    "is_wrapped": "shmvec.envs.access:is_wrapped",
    "call": "shmvec.envs.access:call",
    "call_or_get": "shmvec.envs.access:call_or_get",
    "set_on_owner": "shmvec.envs.access:set_on_owner",
    "set_on_owner_or_outermost": "shmvec.envs.access:set_on_owner_or_outermost",
    "set_on_outermost": "shmvec.envs.access:set_on_outermost",
    "wrap": "shmvec.vector.wrapping:wrap_session",
    "as_flat": "shmvec.vector.plain:as_flat",
    "as_embodied": "shmvec.envs.embodied:as_embodied",
    "embodied_specs": "shmvec.envs.embodied:specs_of",
    "as_rollout_game": "shmvec.envs.multi_agent:as_rollout_game",
    "on_parallel_env": "shmvec.envs.multi_agent:on_parallel_env",
    "give_final_state": "shmvec.envs.multi_agent:give_final_state",
    "prefetch": "shmvec.vector.prefetch:_start",
    "trace": "shmvec.stepping.trace:_join",
}
_MESSAGES = {handler: message for message, handler in HANDLERS.items()}


def message_for(handler: Callable[..., Any]) -> str | None:
    return _MESSAGES.get(f"{handler.__module__}:{handler.__qualname__}")


@functools.cache
def handler_of(message: str) -> Callable[..., Any]:
    if message not in HANDLERS:
        raise ShmvecError(
            f"the server has shmvec {__version__}, which does not know the message {message!r}; "
            "upgrade shmvec on the server, and restart it"
        )
    return pkgutil.resolve_name(HANDLERS[message])  # type: ignore[no-any-return]
