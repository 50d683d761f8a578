"""Carries an env's exception to the caller, and words the other ways in which a worker fails."""

import contextlib
import os
import re
import signal
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from shmvec.envs.adapters import MOVE_TO_INFO
from shmvec.envs.block import EnvsFailed
from shmvec.errors import EnvTimeoutError, MismatchError, ShmvecError, WorkerDiedError
from shmvec.ipc.process import STOPPED_SECONDS
from shmvec.pickling.codec import Codec, CopyCodec

#: Plain data that describes one exception.
Report = dict[str, Any]


class WorkerTraceback(Exception):
    """Set as the cause of a rebuilt exception, so that the worker's traceback prints above it."""


class StartFailed(Exception):
    """A worker could not be made ready. Wrapping `error` tells it from one raised by a signal handler."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


@contextlib.contextmanager
def unwrap_start_failure() -> Iterator[None]:
    try:
        yield
    except StartFailed as failed:
        raise failed.error from failed.error.__cause__


def name_envs(ids: Iterable[int]) -> str:
    ids = list(ids)
    if len(ids) == 1:
        return f"env {ids[0]}"
    if len(ids) > 2 and ids == list(range(ids[0], ids[-1] + 1)):
        return f"envs {ids[0]} to {ids[-1]}"
    return f"envs {', '.join(map(str, ids[:16]))}{' and more' if len(ids) > 16 else ''}"


def report(error: BaseException, envs: range | str, during: str, codec: Codec) -> list[Report]:
    """Describe what was raised in the worker that holds `envs`. One that has none gives its name instead."""
    errors = error.errors if isinstance(error, EnvsFailed) else {None: error}
    if isinstance(envs, str):
        return [_describe(each, envs, codec) for each in errors.values()]
    return [
        _describe(each, f"{name_envs(envs if row is None else [envs[row]])}, during {during}", codec)
        for row, each in errors.items()
    ]


def _describe(error: BaseException, where: str, codec: Codec) -> Report:
    described = {
        "where": where,
        "summary": f"{type(error).__name__}: {_text(error)}",
        "traceback": "".join(traceback.format_exception(error)),
        "advice": _advice(error, isinstance(codec, CopyCodec)),
    }
    if isinstance(codec, CopyCodec):
        return described | {"original": error}  # Its frames are there for a debugger.
    # Each of these may fail to pickle, or to unpickle, without spoiling the others.
    for key, part in ("whole", error), ("class", type(error)), ("args", error.args), ("state", vars(error)):
        with contextlib.suppress(Exception):
            described[key] = codec.dumps(part)
    return described


def _advice(error: BaseException, inline: bool) -> str:
    """The cure, for errors whose own message hides the cause."""
    files = {
        os.path.basename(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(error.__traceback__)
    }
    asked_for_input = isinstance(error, EOFError) and "reading a line" in _text(error)
    if not inline and (asked_for_input or not files.isdisjoint(("bdb.py", "pdb.py"))):
        return (
            "A worker has no keyboard, so breakpoint() and input() cannot wait there. Pass num_workers=0 to "
            "run the envs in your own process."
        )
    if isinstance(error, ValueError) and re.match(r"too many values to unpack \(expected 5\b", _text(error)):
        return f"If an env's step returns more than five values, {MOVE_TO_INFO}."
    return ""


def advise_on_sharing(error: Exception, envs: range, building: int | None) -> Exception:
    """Add a note if building an env failed in a process where another had been built."""
    if building is not None and building > envs.start and not isinstance(error, MismatchError):
        error.add_note(
            f"Env {envs.start} had been built in the same process. If the simulator allows only one instance "
            "in a process, pass num_workers=len(env_fns)."
        )
    return error


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "(unprintable)"


def rebuild(described: Report, codec: Codec) -> Exception:
    """The exception as its own type if that can be had, else as a ShmvecError."""
    where, summary = described["where"], described["summary"]
    found = described["original"] if "original" in described else _unpack(described, codec)
    # Only an Exception: an env's SystemExit must not end the trainer.
    error: Exception = found if isinstance(found, Exception) else ShmvecError(f"{where}: {summary}")
    if isinstance(error, MismatchError):  # An env's own message stays as the env wrote it.
        error.args = (f"{where.partition(', during')[0]}: {error.args[0]}",)
    if error is not described.get("original"):
        error.__cause__ = WorkerTraceback(f"{where}\n{described['traceback']}".rstrip())
    error.add_note(f"Raised by {where}.")
    if advice := described.get("advice"):
        error.add_note(advice)
    return error


def headline(error: BaseException) -> str:
    """The error on one line."""
    first_line = _text(error).partition("\n")[0]
    return " ".join([f"{type(error).__name__}: {first_line}", *getattr(error, "__notes__", ())[:1]])


def _unpack(described: Report, codec: Codec) -> Any:
    def load(key: str, default: Any = None) -> Any:
        try:
            return codec.loads(described[key])
        except Exception:
            return default

    whole, cls, args = load("whole"), load("class"), load("args")
    if isinstance(whole, BaseException) and repr(whole.args) == repr(args):
        return whole
    if not (isinstance(cls, type) and issubclass(cls, Exception)):
        return None
    try:  # Its constructor takes other arguments than it stores, so go round the constructor.
        error = cls.__new__(cls)
        error.args = (described["summary"].partition(": ")[2],) if args is None else tuple(args)
        vars(error).update(load("state", {}))
        str(error)
    except Exception:
        return None
    return error


def combine(errors: Sequence[Exception]) -> Exception:
    """The first error, with the others in its notes."""
    first, *others = errors
    for other in others[:8]:
        first.add_note("\nAt the same time:\n" + "".join(traceback.format_exception(other)).rstrip())
    for other in others[8:]:
        first.add_note(f"At the same time: {headline(other)}")
    return first


def gather(getters: Iterable[Callable[[], Any]]) -> list[Any]:
    """What each returns. If any raises, the first error is raised, with the others in its notes."""
    results, errors = [], []
    for get in getters:
        try:
            results.append(get())
        except Exception as error:
            errors.append(error)
    if errors:
        try:
            raise combine(errors)
        finally:
            errors.clear()  # Or the error's traceback and this list would form a cycle.
    return results


def raised(reports: Sequence[Report], codec: Codec) -> Exception:
    return combine([rebuild(described, codec) for described in reports])


def died(worker: str, envs: range, running: int | None, exitcode: int | None, stack: str) -> WorkerDiedError:
    if exitcode is None:
        how = "closed its connection"
    elif exitcode == -signal.SIGSTOP:
        how = f"was stopped by a signal, such as SIGSTOP, and not continued for {STOPPED_SECONDS:g} s"
    elif exitcode >= 0:
        how = f"exited with code {exitcode}"
    else:
        names = {int(number): number.name for number in signal.Signals}
        how = f"was killed by {names.get(-exitcode, f'signal {-exitcode}')}"
    when = "between steps" if running is None else f"while env {running} was running"
    message = f"{worker}, which held {name_envs(envs)}, {how} {when}"
    if not envs:
        message = (
            f"{worker} {how if exitcode in (None, -signal.SIGSTOP) else f'died with exit code {exitcode}'}"
        )
    if exitcode == -signal.SIGKILL:
        message += "; if nobody sent that, the system ran out of memory"
    return WorkerDiedError(f"{message}\n{stack}".rstrip(), envs, exitcode)


def hung(worker: str, envs: range, running: int | None, option: str, limit: float, stack: str) -> Exception:
    stuck = envs if running is None else [running]
    who = f"{name_envs(stuck)} in {worker}" if envs else worker
    message = f"{who} gave no answer within {option}={limit:g} s"
    return EnvTimeoutError(f"{message}\n{stack}".rstrip(), stuck)
