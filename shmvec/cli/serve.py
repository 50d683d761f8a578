"""`shmvec serve`: keeps envs loaded while trainers come and go."""

from __future__ import annotations

import argparse
import functools
import logging

from shmvec.bench.kinds import first, playable
from shmvec.cli.arguments import BadUsage, duration, whole_number
from shmvec.cli.loading import ReturnedList, add_env_arguments, load
from shmvec.envs.batched.factory import BatchedFactory
from shmvec.envs.block import BlockFactory
from shmvec.errors import UsageError
from shmvec.ipc import linux
from shmvec.server.folder import check_name
from shmvec.server.serving import Server
from shmvec.workers.options import Options

JSON = False

_EPILOG = """\
It runs in the foreground and logs to stderr, the workers' records included.
Workers inherit its environment variables and working directory.

SIGTERM, Ctrl-C and SIGHUP stop it with status 0: it hangs up on the trainers,
gives each env 10 s to close, and removes its socket. The status is 1 if the
name is taken or the envs cannot be built at the start, and 2 for bad usage.
If it is killed, its workers die with it, and the socket that it leaves does
not block the next server.
"""


def server_name(text: str) -> str:
    try:
        return check_name(text)
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EPILOG
    add_env_arguments(parser)
    add = parser.add_argument
    add("--num-envs", type=whole_number(1), metavar="N", help="leave it out if ENV returns a list")
    add(
        "--name",
        type=server_name,
        required=True,
        help="what trainers pass to shmvec.connect: 1 to 64 ASCII letters, digits, '_', '.' and '-', "
        "starting with a letter or digit",
    )
    add(
        "--workers",
        type=whole_number(1),
        metavar="N",
        help="at most one per env (default: one per core; 1 for batched envs)",
    )
    add(
        "--worker-threads",
        type=whole_number(1),
        default=1,
        metavar="N",
        help="BLAS, OpenMP, numba and torch threads in each worker (default: 1)",
    )
    add("--pin-workers", action="store_true", help="keep each worker on one core")
    add("--no-accelerate", action="store_true", help="run stock wrappers and envs as they are")
    add(
        "--max-restarts",
        type=whole_number(0),
        default=0,
        metavar="N",
        help="failed workers to replace for each trainer, before it gets the error (default: 0)",
    )
    add(
        "--step-timeout",
        type=duration,
        metavar="S",
        help="how long one env's step, reset or call may take before it counts as hung (default: no limit)",
    )
    add(
        "--start-timeout",
        type=duration,
        default=Options.start_timeout,
        metavar="S",
        help="how long one env may take to build (default: %(default)g)",
    )
    add(
        "--drain-timeout",
        type=duration,
        default=30.0,
        metavar="S",
        help="how long a worker may stay in the step or reset of a trainer that has gone before it is "
        "replaced; it gets at least 1 s (default: %(default)g)",
    )


def run(args: argparse.Namespace) -> None:
    envs = load(args.env, args.env_kwargs, args.env_wrapper)
    if not (args.num_envs or envs.listed):
        value, _, _, spec = envs.call.found
        if spec or isinstance(value, type | BlockFactory):
            raise BadUsage("--num-envs is required, unless ENV gives a list of factories")
        envs = envs.as_list()
    factories = [
        fn if isinstance(fn, BlockFactory) else functools.partial(playable, fn) for fn in envs.factories
    ]
    env_fns = first(factories, envs.count(args.num_envs) or envs.listed or 0)
    # Splitting a batched env can change its results, so it stays whole, as in any pool.
    default_workers = 1 if isinstance(env_fns[0], BatchedFactory) else linux.usable_cores()
    options = Options(
        num_workers=args.workers or default_workers,
        worker_threads=args.worker_threads,
        pin_workers=args.pin_workers,
        accelerate=not args.no_accelerate,
        max_restarts=args.max_restarts,
        step_timeout=args.step_timeout,
        start_timeout=args.start_timeout,
    )
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"%(asctime)s {args.name}: %(message)s", "%Y-%m-%d %H:%M:%S"))
    log = logging.getLogger("shmvec")
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    try:
        Server(args.name, args.env, env_fns, options, args.drain_timeout).run()
    except ReturnedList:  # Starting over, as the other commands do, would drop trainers that are waiting.
        if envs.listed:
            raise
        raise BadUsage(f"{args.env} returns a list of factories; leave --num-envs out to serve it") from None
