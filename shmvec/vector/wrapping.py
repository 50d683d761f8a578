"""Steppers for the vector env classes that put an adapter of their own around each env."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import gymnasium

from shmvec.envs.block import EnvSpec
from shmvec.envs.python import PythonBlock
from shmvec.errors import UsageError
from shmvec.stepping.stepper import Stepper
from shmvec.workers.factories import Factory, check_factories
from shmvec.workers.session import Session
from shmvec.workers.supervisor import Supervision

Wrap = Callable[[Any], Any]


def wrapping_stepper(
    env_fns: Iterable[Factory] | Supervision, wrap: Wrap, options: Mapping[str, Any], **settings: Any
) -> Stepper:
    """A stepper for `wrap(env)` of each env. `settings` are those of `Stepper`.

    A server's envs are built already, and stay wrapped only until this stepper disconnects. The adapter's
    spaces must then depend only on the env's spaces.
    """
    if not isinstance(env_fns, Supervision):
        factories = [functools.partial(_build, wrap, factory) for factory in check_factories(env_fns)]
        return Stepper(factories, options, **settings)
    env_fns.specs = [_wrapped_spec(wrap, spec) for spec in env_fns.specs]
    stepper = Stepper(env_fns, options, **settings)
    try:
        stepper.broadcast(wrap_session, wrap, key=wrap_session)
    except BaseException:
        stepper.close()
        raise
    return stepper


def wrap_session(session: Session, wrap: Wrap) -> None:
    """Wrap the envs for this session only. The worker keeps the unwrapped block for the next one."""
    if not isinstance(session.block, PythonBlock):
        raise UsageError("a server's compiled or batched envs cannot be wrapped; attach as a Pool")
    bare = session.block
    unwrapped = dict(enumerate(bare.envs))

    def build(row: int) -> Any:
        return wrap(unwrapped.pop(row) if row in unwrapped else bare.rebuild(row))

    session.block = block = PythonBlock([functools.partial(build, row) for row in range(len(bare.envs))])
    if bare.is_accelerated:
        block.accelerate()
    session.block.attach(session.buffers)


def _build(wrap: Wrap, factory: Factory) -> Any:
    return wrap(factory())


def _wrapped_spec(wrap: Wrap, spec: EnvSpec) -> EnvSpec:
    outline: Any = gymnasium.Env()
    vars(outline).update(spec._asdict())
    adapter = wrap(outline)
    return spec._replace(observation_space=adapter.observation_space, action_space=adapter.action_space)
