"""The `shmvec` command: parsing, `--json` and one-line errors for every subcommand.

A subcommand is one line in `COMMANDS` and the module of that name in this folder, which defines

    def add_arguments(parser: argparse.ArgumentParser) -> None
    def run(args: argparse.Namespace) -> Report

It gets `--traceback`, and `--json` unless it sets `JSON = False`; then `run` may return None. It reports a
problem by raising `ShmvecError`, or `BadUsage` if the command line is at fault. Only the chosen module is
imported.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import importlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from typing import NoReturn

from rich.console import Console

from shmvec import __version__
from shmvec.bench.tracebacks import place_of, trace_of
from shmvec.cli.arguments import BadUsage
from shmvec.cli.report import Report
from shmvec.errors import ShmvecError, require_linux

COMMANDS = {
    "bench": "measure shmvec on an env, beside the usual alternatives",
    "tune": "find the best env count, worker count and batch size for an env",
    "check": "find what in an env would give wrong results or slow a pool down",
    "serve": "keep envs loaded, for trainers to attach to with shmvec.connect",
    "status": "show the running servers, their speed and their trainers",
}

_MOST_CHARACTERS = 400  # Of an env's own message.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadUsage(f"{message} (see `{self.prog} --help`)")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The exit status is 1 after an error, 2 after bad usage and 130 after Ctrl-C."""
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        require_linux()
        args = _parse(words)
        with _stdout_to_stderr() if args.json else contextlib.nullcontext():
            report: Report | None = args.run(args)
    except KeyboardInterrupt:
        return _fail("interrupted", 130, words)
    except BadUsage as error:
        return _fail(str(error), 2, words)
    except Exception as error:
        if "--traceback" in words:
            print(trace_of(error), end="", file=sys.stderr)
        return _fail(_message(error, "--traceback" in words), 1, words)
    if report is None:
        return 0
    if args.json:
        print(json.dumps(report.data, indent=2))
    else:
        Console(markup=False, highlight=False, emoji=False).print(report.text, crop=False)
    return report.status


def _parse(words: list[str]) -> argparse.Namespace:
    parser = _Parser(prog="shmvec", description="A shared-memory env server.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"shmvec {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.formatter_class = argparse.RawDescriptionHelpFormatter  # Keeps the lines of an epilog.
        if words[:1] == [name]:
            module = importlib.import_module(f"shmvec.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run, json=False)
            command.add_argument("--traceback", action="store_true", help="show the traceback of an error")
            if getattr(module, "JSON", True):
                command.add_argument(
                    "--json", action="store_true", help="print one JSON object, and all else on stderr"
                )
    return parser.parse_args(words or ["--help"])


def _message(error: Exception, has_traceback: bool) -> str:
    """shmvec's own errors say what to do. Any other is most likely the env's, so it says where that is."""
    original = getattr(error, "original", None) or error
    if isinstance(original, ShmvecError):
        return "\n".join([str(error), *getattr(error, "__notes__", ())])
    text = str(error) if isinstance(error, ShmvecError) else f"{type(error).__name__}: {error}"
    text = " ".join([*text.split(), *getattr(error, "__notes__", ())])
    if has_traceback:
        return text
    text = text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}..."
    place = place_of(error)
    return f"{text} ({f'{place}; ' if place else ''}--traceback shows more)"


def _fail(message: str, status: int, words: list[str]) -> int:
    print(f"shmvec: {message}", file=sys.stderr)
    if "--json" in words:
        print(json.dumps({"error": message}))
    return status


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Moves the descriptor as well as `sys.stdout`, since envs print from C and from workers."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)
