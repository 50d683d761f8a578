"""A worker logs at the trainer's levels, and its records go to the trainer's handlers."""

import logging
import numbers
import pickle
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_SENT = "_shmvec_sent"


class _Logger(NamedTuple):
    level: int
    propagate: bool
    disabled: bool
    handlers: list[str]


class LogSetup:
    """The trainer's loggers as they are now."""

    def __init__(self) -> None:
        loggers = _loggers()
        self._loggers = {
            name: _Logger(each.level, each.propagate, each.disabled, [*map(_identify, each.handlers)])
            for name, each in loggers.items()
        }
        # A worker must not make those that a library gives a class of its own.
        self._to_make = [
            name
            for name, state in self._loggers.items()
            if type(loggers[name]) is logging.Logger and state != (logging.NOTSET, True, False, [])
        ]
        self._disable = logging.root.manager.disable
        self._captures_warnings = logging._warnings_showwarning is not None  # type: ignore[attr-defined]

    def apply(self, send: Callable[[bytes], bool]) -> None:
        """In a worker: have records sent where the trainer has handlers. `send` returns whether it could."""
        for name in self._to_make:
            logging.getLogger(name)
        for name, logger in _loggers().items():
            if name in self._loggers:
                logger.handlers = []
                if theirs := self._loggers[name].handlers:
                    logger.handlers.append(_Forwarder(send, theirs, logger.handlers))
        # For handlers that the trainer adds later. One on the root would disable an env's `basicConfig`.
        logging.lastResort = _Forwarder(send, [], [])
        logging.captureWarnings(self._captures_warnings)
        self.set_levels()

    def set_levels(self) -> None:
        """In a worker. Repeat it after imports: a module sets its own level before the script changes it."""
        for name, logger in _loggers().items():
            if name in self._loggers:
                logger.level, logger.propagate, logger.disabled, _ = self._loggers[name]
        logging.disable(self._disable)  # It also clears what loggers have cached of their levels.


def deliver(payload: bytes) -> None:
    """In the trainer: hand a worker's record to the handlers."""
    record = logging.makeLogRecord(pickle.loads(payload))
    if record.levelname == f"Level {record.levelno}":  # The script has given that level its name.
        record.levelname = logging.getLevelName(record.levelno)
    logging.getLogger(record.name).handle(record)


def _loggers() -> dict[str, logging.Logger]:
    named = dict(logging.root.manager.loggerDict)
    return {"": logging.root} | {name: x for name, x in named.items() if isinstance(x, logging.Logger)}


def _identify(handler: logging.Handler) -> str:
    return f"{type(handler).__qualname__} {getattr(handler, 'baseFilename', '')}"


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[[bytes], bool], theirs: list[str], mine: list[logging.Handler]) -> None:
        """`theirs` and `mine` are the handlers of one logger, in the trainer and here."""
        super().__init__()
        self._send, self._theirs, self._mine = send, theirs, mine

    def emit(self, record: logging.LogRecord) -> None:
        if len(self._mine) > 1:  # An import adds the same handler on both sides, and one record is enough.
            self._mine[:] = [
                each for each in self._mine if each is self or _identify(each) not in self._theirs
            ]
        if hasattr(record, _SENT):
            return
        try:
            if not self._send(pickle.dumps(_fields(record))):  # As in a process that an env has forked.
                logging._defaultLastResort.handle(record)  # type: ignore[attr-defined]
            setattr(record, _SENT, True)
        except Exception:
            self.handleError(record)


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    """As plain data, so that loading it cannot fail."""
    fields = vars(record) | {"args": None, "exc_info": None}
    if record.args or not isinstance(record.msg, dict):
        fields["msg"] = record.getMessage()
    if record.exc_info and not record.exc_text:
        fields["exc_text"] = logging.Formatter().formatException(record.exc_info)
    return {name: _plain(value) for name, value in fields.items()}


def _plain(value: Any) -> Any:
    kind = type(value)
    if kind in (list, tuple):
        return kind(map(_plain, value))
    if kind is dict:
        return {_plain(key): _plain(each) for key, each in value.items()}
    is_number = isinstance(value, numbers.Number | np.ndarray) and kind.__module__ in ("builtins", "numpy")
    return value if is_number or kind in (str, bytes, type(None)) else str(value)
