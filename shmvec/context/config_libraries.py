"""The settings that absl's flags and gin hold. Each becomes a function that makes it in a worker."""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any


def config_settings() -> Iterator[tuple[str, Callable[[], None]]]:
    """Each with its name, for the warning if it cannot be sent."""
    if (flags := sys.modules.get("absl.flags")) and flags.FLAGS.is_parsed():
        yield "absl.flags.FLAGS", _mark_parsed
        for name in flags.FLAGS:
            yield f"the flag --{name}", functools.partial(_set_flag, name, flags.FLAGS[name].value)
    if gin := sys.modules.get("gin.config"):
        for key, bindings in gin._CONFIG.items():
            for parameter, value in bindings.items():
                name = f"the gin binding {'/'.join(filter(None, key))}.{parameter}"
                yield name, functools.partial(_bind, key, parameter, _resolve_constants(value, gin))


def _mark_parsed() -> None:
    from absl import flags

    flags.FLAGS.mark_as_parsed()


def _set_flag(name: str, value: Any) -> None:
    """The script, or a module not yet imported, may be what defines it. Defining it later changes nothing."""
    from absl import flags

    if name not in flags.FLAGS:
        flags.DEFINE(flags.ArgumentParser(), name, None, "", allow_override=True)
    elif flags.FLAGS[name].value is value:
        return
    flags.FLAGS[name].value, flags.FLAGS[name].using_default_value = value, False


def _resolve_constants(value: Any, gin: Any) -> Any:
    """Put in the values of `gin.constant`s, which the script may be what defines."""
    if type(value) is dict:
        return {key: _resolve_constants(each, gin) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_resolve_constants(each, gin) for each in value)
    if isinstance(value, gin.ConfigurableReference) and value.configurable.wrapped is gin._retrieve_constant:
        return value.scoped_configurable_fn()
    return value


def _bind(key: tuple[str, str], parameter: str, value: Any) -> None:
    """`bind_parameter` would refuse a configurable whose module has not been imported yet."""
    from gin import config

    config._CONFIG.setdefault(key, {})[parameter] = value
