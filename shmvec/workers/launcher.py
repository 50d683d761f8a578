"""Starts worker processes. Each gets the trainer as it was when the pool was made, however late it starts."""

import contextlib
import functools
import itertools
import pickle
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from shmvec.context import logs
from shmvec.context.config_libraries import config_settings
from shmvec.context.libraries import needed_libraries
from shmvec.context.own_modules import Source, differing_settings, own_files
from shmvec.context.trainer import Context
from shmvec.errors import EnvTimeoutError, ShmvecError
from shmvec.ipc.channel import Channel, ChannelClosed, Message
from shmvec.ipc.process import Child, CleanStart
from shmvec.ipc.template import NoFork, Template
from shmvec.pickling import script
from shmvec.pickling.codec import ParentCodec
from shmvec.pickling.packing import Packer
from shmvec.workers import worker as worker_module
from shmvec.workers.factories import Factory, common_block_factory, pack_registry
from shmvec.workers.options import Options, check_seconds
from shmvec.workers.protocol import Line
from shmvec.workers.setup import Inherited, Launch, Setup

_MOST_NAMED = 12  # In one warning.


class Launcher:
    """Any thread may start workers, once `start_template` has returned."""

    def __init__(
        self,
        factories: Sequence[Factory],
        options: Options,
        *,
        needs_copies: bool = False,
        libraries: Sequence[str] = (),
        session_codec: str = "shmvec.pickling.codec:WorkerCodec",
    ) -> None:
        """`needs_copies`: a forked worker will build more than one env, and they must share no data.
        Workers import `libraries` beside those that the factories need."""
        self._options, self._session_codec = options, session_codec
        self._method, self._clean_start = options.start_method, CleanStart()
        self._environ_of = functools.cache(options.environ_of)
        self._generations: dict[int, Iterator[int]] = defaultdict(itertools.count)
        self._template: Template | None = None
        self._inherited: Inherited | None = None
        self._sources: dict[str, Source] = {}
        self._members: dict[str, bytes] = {}
        self._missing: dict[str, bool] = {}  # Settings that workers lack, and whether a warning has said so.
        self._edited: set[str] = set()
        self._context = Context()
        packer, init = self._pack(factories, needs_copies)
        self._libraries, files, registry, config = [], {}, [], {}
        if self._method != "fork":
            code, pickles = list(packer.code), dict.fromkeys(filter(None, self._packed))
            self._libraries = [*needed_libraries(code, pickles, with_envs=init is None), *libraries]
            files, registry, config = own_files(), pack_registry(packer.pack), self._pack_config(packer)
        tracker = packer.enclosures.tracker()
        setup = self._method, self._context, self._libraries, files, registry, config, init, packer.finish()
        self._setup = pickle.dumps(Setup(*setup, tracker, options.worker_threads))
        self._seal = packer.enclosures.seal
        self._seal(b"")  # It holds the files from now on, whatever the script closes.

    def start_template(self, workers: Sequence[int], replaces: bool) -> None:
        """Start one if that is safe and pays, for these workers and maybe their replacements."""
        environ = self._environ_of(workers[0])
        if self._method == "fork" and replaces:
            self._template = Template("fork", {}, inherited=self._inherited)
        elif self._method is None and (replaces or len(workers) > 1):
            if any(self._environ_of(worker) != environ for worker in workers):
                return
            prepare = functools.partial(worker_module.prepare_template, self._context.argv, self._libraries)
            self._template = Template(self._clean_start, environ, prepare)
        else:
            return
        self._template_environ = environ
        limit = check_seconds("start_timeout", self._options.start_timeout)
        try:
            self._template.wait_until_ready(limit)
        except NoFork:
            self.close()
        except TimeoutError:
            message = f"importing the envs' libraries took longer than start_timeout={limit:g} s"
            raise EnvTimeoutError(f"{message}\n{self._template.child.stack()}".rstrip()) from None
        except BaseException:
            self.close()  # Nobody knows whether it is safe.
            raise

    def start(self, worker: int, envs: range, known_as: range, home: int | None) -> Child:
        child = self._start_process(self._environ_of(worker))
        launch = Launch(
            self._setup,
            worker,
            next(self._generations[worker]),
            envs,
            known_as,
            self._packed[envs.start : envs.stop],
            dict(self._sources),
            self._options.core_of(worker),
            home,
            self._session_codec,
            self._options.accelerate,
        )
        with contextlib.suppress(ChannelClosed):  # Listening will tell what became of it.
            child.channel.send(Message(Line.LAUNCH, self._seal(pickle.dumps(launch))))
        return child

    def hear(self, message: Message) -> None:
        """Act on one of the messages that a worker may send at any time."""
        if message.tag == Line.LOG:
            logs.deliver(message.payload)
        elif message.tag == Line.SOURCE:
            name, source = pickle.loads(message.payload)
            if self._sources.setdefault(name, source) != source:
                self._edited.add(source.path)
        elif message.tag == Line.SETTINGS:
            for name in differing_settings(pickle.loads(message.payload)):
                self._missing.setdefault(name, False)
        else:
            channel = Channel.adopt(*message.descriptors)
            with contextlib.closing(channel), contextlib.suppress(ChannelClosed):
                channel.send(self._member(message.payload.decode()))

    def warn_of_differences(self) -> None:
        """Of what the workers that have started have told. Each difference is named once."""
        edited, self._edited = sorted(self._edited), set()
        if edited:
            warnings.warn(
                f"workers run different versions of {', '.join(edited)}, which was edited", stacklevel=2
            )
        if names := [name for name, warned in self._missing.items() if not warned]:
            self._missing |= dict.fromkeys(names, True)
            more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
            warnings.warn(
                f"the workers do not have this process's value of {', '.join(names[:_MOST_NAMED])}{more}, "
                "since they import modules anew. If an env needs it, pass it to the env's factory or set it "
                'in worker_init; or pass start_method="fork".',
                stacklevel=2,
            )

    def close(self) -> None:
        """End the template. Workers that are started after this start by themselves."""
        if (template := self._template) is not None:
            template.close()
            self._template = None

    def _pack(self, factories: Sequence[Factory], needs_copies: bool) -> tuple[Packer, bytes | None]:
        """Pack the factories. Returns the packer, and the packed `worker_init`."""
        init = self._options.worker_init
        self._packed: list[bytes | None] = [None] * len(factories)
        if self._method != "fork":
            packer = Packer(can_fork=self._method is None)
            try:
                self._packed = _pack_each(packer.pack, factories)
                return packer, None if init is None else packer.pack(init)
            except Exception as error:
                self._fall_back_to_fork(
                    "worker_init" if any(self._packed) or not factories else "an env factory", error
                )
        packer = Packer()
        self._packed = [None] * len(factories)
        if needs_copies and factories and not common_block_factory(factories):
            with contextlib.suppress(Exception):  # The envs of a worker then share what the factories hold.
                self._packed = _pack_each(packer.pack_for_fork, factories)
        script.give_tokens()
        self._inherited = Inherited(factories, init, packer.inherited)
        return packer, None

    def _fall_back_to_fork(self, what: str, error: Exception) -> None:
        if self._method is not None:
            raise ShmvecError(
                f"{what} cannot be pickled ({error}), which start method {self._method!r} needs. Create "
                'that object inside the function, or use "fork".'
            ) from error
        warnings.warn(
            f"{what} cannot be pickled ({error}), so the workers are forked, which can deadlock once this "
            "process has used torch, OpenMP or OpenGL. Create that object inside the function, or pass "
            'start_method="fork".',
            stacklevel=7,
        )
        self._method = "fork"

    def _pack_config(self, packer: Packer) -> dict[str, bytes]:
        packed = {}
        for name, setter in config_settings():
            try:
                packed[name] = packer.pack(setter)
            except Exception:
                self._missing[name] = False
        return packed

    def _start_process(self, environ: dict[str, str]) -> Child:
        template = self._template
        if template is not None and (self._method == "fork" or environ == self._template_environ):
            try:
                return Child(worker_module.main, environ, template)
            except NoFork:
                self.close()
        return Child(worker_module.main, environ, self._method or self._clean_start, self._inherited)

    def _member(self, name: str) -> Message:
        """A class or function of the script, as it was when a worker first asked for it."""
        try:
            if name not in self._members:
                self._members[name] = ParentCodec().dumps(getattr(sys.modules["__main__"], name))
        except Exception as error:
            return Message(False, str(error).encode())
        return Message(True, self._members[name])


def _pack_each(pack: Callable[[Any], bytes], factories: Sequence[Factory]) -> list[bytes | None]:
    distinct = {id(factory): factory for factory in factories}
    packed = {key: pack(factory) for key, factory in distinct.items()}
    return [packed[id(factory)] for factory in factories]
