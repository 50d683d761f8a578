"""The worker's side of a link: runs the orders of one client on a block."""

import contextlib
import copy
import importlib
import resource
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter_ns
from typing import Any

import numpy as np

from shmvec.buffers.records import RecordReader, RecordWriter
from shmvec.buffers.rewards import RewardWriter, reward_kinds
from shmvec.buffers.ring import Ring
from shmvec.buffers.schema import Form, Schema
from shmvec.buffers.step_buffers import TABLES, StepBuffers
from shmvec.buffers.tree import Shape, Tree
from shmvec.envs.block import Block, BlockBuffers, EnvsFailed, SlotView
from shmvec.envs.python import PythonBlock
from shmvec.ipc.channel import Channel, ChannelClosed, MemoryChannel, Message
from shmvec.ipc.descriptors import Descriptor
from shmvec.ipc.semaphore import poster
from shmvec.pickling.codec import Codec, CopyCodec
from shmvec.pickling.sharing import copy_unless_shared
from shmvec.workers import faults
from shmvec.workers.protocol import (
    BEATS,
    BUSY_NS,
    CALL,
    DEPTH,
    DONE,
    DONE_AT,
    FINISHED,
    MAILED,
    NOTICE,
    QUEUE,
    RELAY,
    REQUEST,
    RESET,
    RUNNING,
    SETUP,
    SOME,
    STARTED,
    STARTING,
    STEP,
    STEPS,
    parse_destination,
)

_KINDS = {STEP: "step", RESET: "reset", CALL: "a call"}
_UNUSUAL = SOME | RELAY
_SLOW_NS = 2_000_000  # Only a step that takes longer is worth asking whether its envs sleep.
_PLANNED_ROWS = 1 << 17  # There is no end of subsets, and their plans must not fill the memory.


class Session:
    """A call's request is `(function, args)`, and runs as `function(session, *args)`. The public
    methods below are such functions, and so is any other code that is to run in a worker."""

    def __init__(
        self,
        block: Any,
        envs: range,
        words: memoryview,
        channel: Channel | MemoryChannel,
        codec: Codec,
        name: str = "",
    ) -> None:
        """`block` is a `Block`, or the `Resident` of a worker that has no `envs`. Errors then give `name`."""
        self.block: Block = block
        self.envs, self.codec, self._blamed = envs, codec, envs or name
        self.state: dict[Any, Any] = {}  #: For calls to keep things in.
        self.schemas: dict[int, Schema] = {}  #: Those that it has announced, by id.
        self.descriptors: Sequence[Descriptor] = ()  #: Those that came with the current request.
        #: If set, it is told each order, with its start and end in `perf_counter_ns`.
        self.observer: Callable[[int, int, int], None] | None = None
        self.words, self._channel = words, channel
        self._mine = slice(envs.start, envs.stop)
        self._all_rows = range(len(envs))
        self._rings: dict[int, Ring] = {}
        self._views: dict[tuple[int, int], SlotView] = {}
        self._plans: dict[Any, tuple[Sequence[int], SlotView, Callable[[Any], list[Any]]]] = {}
        self._pickled: list[dict[int, Any]] = []
        self._sleep: _SleepMeter | None = _SleepMeter()
        self._relays: list[Callable[[], object]] = []

    def run_next(self) -> int:
        """Run the next order, and return it; or report its failure, and return 0."""
        words = self.words
        words[STARTED] = seq = words[FINISHED] + 1
        entry = QUEUE + 2 * (seq % DEPTH)
        key: Any
        key = order = words[entry]
        number = words[entry + 1]
        start = perf_counter_ns()
        try:
            if order & _UNUSUAL:
                for wake in self._relays if order & RELAY else ():
                    wake()
                if order & SOME:
                    key = order, (self._marks == number).tobytes()
            if plan := self._plans.get(key):
                rows, view, read_actions = plan
                self.block.step(rows, read_actions(None), view)
                words[STEPS] += len(rows)
            elif order & CALL:
                self._answer(seq, NOTICE if order & SETUP else number)
            else:
                self._fill(seq, order, key)
            if any(self._pickled) and not order & CALL:
                self._send_pickled(number)
        except ChannelClosed:
            raise
        except BaseException as error:
            if not isinstance(error, Exception) and isinstance(self.codec, CopyCodec):
                raise  # The caller's own Ctrl-C, or an exit from its signal handler.
            if not isinstance(error, Exception) and not order & CALL:
                error = EnvsFailed({words[RUNNING]: error})
            during = _KINDS[order & (STEP | RESET | CALL)]
            self.notify("failure", faults.report(error, self._blamed, during, self.codec))
            return 0
        end = perf_counter_ns()
        words[BUSY_NS] += end - start
        if end - start > _SLOW_NS and order & STEP:
            self._sample_sleep(seq, end - start)
        if self.observer is not None:
            self.observer(order, start, end)
        words[DONE_AT] = end
        words[FINISHED] = seq
        words[DONE] = number
        return order

    def _sample_sleep(self, seq: int, wall_ns: int) -> None:
        if self._sleep is not None and (percent := self._sleep.sample(seq, wall_ns, len(self.envs))):
            self._sleep = None
            self.notify("asleep", percent)

    def close(self) -> None:
        """Let go of the step buffers and the rings now. They are part of reference cycles."""
        vars(self).clear()

    def _fill(self, seq: int, order: int, key: Any) -> None:
        """Any step or reset. For a plain step, it leaves a plan under `key` that skips this next time."""
        ring, slot, action_format = parse_destination(order)
        view = self.view(ring, slot)
        request = self._request(seq) if order & REQUEST else None
        rows: Sequence[int] = self._all_rows
        envs: Any = self._mine
        if order & SOME:
            chosen = np.frombuffer(key[1], bool).nonzero()[0]
            rows, envs = chosen.tolist(), chosen + self.envs.start
        if order & RESET:
            self._reset(rows, view, *(request or ([None] * len(rows), [None] * len(rows), None)))
            return
        read_actions = self._buffers.actions.reader(action_format, envs)
        if not order & REQUEST:
            if order & SOME and len(self._plans) * (len(self.envs) + 16) > _PLANNED_ROWS:
                self._plans.clear()
            self._plans[key] = rows, view, read_actions
        self.block.step(rows, read_actions(request), view)
        self.words[STEPS] += len(rows)

    def _reset(self, rows: Sequence[int], view: SlotView, seeds: Any, options: Any, mask: Any) -> None:
        """With a mask, the envs that it leaves out give their current observations again."""
        if mask is None:
            self.block.reset(rows, seeds, options, view)
            return
        if kept := [row for row in rows if not mask[row]]:
            self.block.repeat(kept, view)
        if chosen := [row for row in rows if mask[row]]:
            self.block.reset(chosen, [seeds[row] for row in chosen], [options[row] for row in chosen], view)

    def _send_pickled(self, number: int) -> None:
        try:
            self._send(number, self.codec.dumps(self._pickled))
        except ChannelClosed:
            raise
        except Exception:
            *tables, observations = self._pickled
            for values in (*tables, *observations.values()):
                self._blame_unpicklable(values)
            raise
        finally:
            for values in self._pickled:
                values.clear()

    def _blame_unpicklable(self, values: dict[int, Any]) -> None:
        for row, value in values.items():
            try:
                self.codec.dumps(value)
            except Exception as error:
                error.add_note("The env returned something that cannot be sent to another process.")
                raise EnvsFailed({row: error}) from None

    def _answer(self, seq: int, tag: int) -> None:
        """A call that raises costs the caller an error, and the worker nothing."""
        try:
            with self.starting():  # Unpickling may import modules.
                function, args = self._request(seq)
            result = function(self, *args)
            try:
                payload = self.codec.dumps(result)
            except Exception:
                if function is Session.apply:
                    self._blame_unpicklable(dict(zip(args[0], result, strict=True)))
                raise
        except (ChannelClosed, BlockBroken):
            raise
        except BaseException as error:
            if self.envs and not isinstance(error, Exception):
                raise
            reports = faults.report(error, self._blamed, "a call", self.codec)
            if tag:
                self._send(-tag, self._dump_plain(reports))
            else:
                self.notify("setup failed", reports)
        else:
            if tag:
                self._send(tag, payload)
        finally:
            self.descriptors = ()

    def _request(self, seq: int) -> Any:
        while (message := self._channel.receive()).tag < seq:
            pass  # An interrupted client may send a request twice.
        self.descriptors = message.descriptors
        return self.codec.loads(message.payload)

    def notify(self, *notice: Any) -> None:
        """Send the client one of the notices that `protocol` lists."""
        self._send(NOTICE, self._dump_plain(notice))

    def _dump_plain(self, value: Any) -> Any:
        return value if isinstance(self.codec, CopyCodec) else self.codec.dumps(value)

    def _send(self, tag: int, payload: Any) -> None:
        self._channel.send(Message(tag, payload))
        self.words[MAILED] += 1

    def _announce(self, form: Form) -> None:
        schema = Schema(form)
        self.schemas[schema.id] = schema
        self.notify("schema", form)

    def ring(self, ring: int) -> Ring:
        return self._rings[ring]

    def view(self, ring: int, slot: int) -> SlotView:
        """Where the block stores a step."""
        view = self._views.get((ring, slot))
        if view is None:
            view = self._views[ring, slot] = SlotView(self._rings[ring].slot(slot), self._mine, self.buffers)
        return view

    def readers(self) -> tuple[RecordReader, RecordReader, RecordReader]:
        """For a call that steps the block itself: the infos, final infos and final observations, by row."""
        info, final_info, final_obs = (
            RecordReader(*self._buffers.table(name, self._mine), self.schemas) for name in TABLES
        )
        return info, final_info, final_obs

    def take_pickled(self) -> list[dict[int, Any]]:
        """For such a call: a copy of what the last step left to be pickled, if anything."""
        if not any(self._pickled):
            return []
        taken = copy.deepcopy(self._pickled)
        for values in self._pickled:
            values.clear()
        return taken

    def steps_in_turn(self) -> bool:
        """Compiled and batched envs step together, so none of them finishes before its neighbours."""
        return isinstance(self.block, PythonBlock)

    def import_modules(self, names: Sequence[str]) -> None:
        with self.starting():
            for name in names:
                importlib.import_module(name)

    def beat(self, steps: int = 0) -> None:
        """Show that a long call is making progress, and count the env steps that it took."""
        self.words[BEATS] += 1
        self.words[STEPS] += steps

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Around building or importing, which `start_timeout` bounds in place of `step_timeout`."""
        self.beat()
        self.words[STARTING] += 1
        try:
            yield
        finally:
            self.beat()
            self.words[STARTING] -= 1

    def set_relays(self) -> None:
        """From now on, an order with the flag RELAY wakes the workers whose semaphores came with this."""
        self._relays = [poster(file) for file in self.descriptors]

    def configure(self, obs: Shape, actions: Shape, num_envs: int, mode: str, track_float32: bool) -> None:
        """Map the step buffers that came with the request, and attach the block to them."""
        trees = Tree(obs, "observation"), Tree(actions, "action")
        self._buffers = step_buffers = StepBuffers(*trees, num_envs, self.descriptors[0])
        info, final_info, final_obs = (
            RecordWriter(*step_buffers.table(name, self._mine), self._announce) for name in TABLES
        )
        self._marks = step_buffers.marks[self._mine]
        reward_is_float32 = step_buffers.reward_is_float32[self._mine].data if track_float32 else None
        running = self.words[RUNNING : RUNNING + 1]
        self.buffers = BlockBuffers(*trees, mode, info, final_info, final_obs, reward_is_float32, running)
        self._pickled = [info.pickled, final_info.pickled, final_obs.pickled, self.buffers.pickled_obs]
        self.buffers.first_env = self.envs.start
        self.block.attach(self.buffers)

    def allow_vector_rewards(self, shape: tuple[int, ...]) -> None:
        """Map the reward kinds that came with the request. The rings that follow have room for `shape`."""
        kinds = reward_kinds(len(self._buffers.marks), self.descriptors[0])["kinds"]
        self.buffers.vector_rewards = RewardWriter(shape, kinds[self._mine])

    def add_ring(self, ring: int, depth: int) -> None:
        vectors, num_envs = self.buffers.vector_rewards, len(self._buffers.marks)
        reward_shape = vectors.shape if vectors else ()
        self._rings[ring] = Ring(self.buffers.obs, num_envs, depth, self.descriptors[0], reward_shape)

    def drop_ring(self, ring: int) -> None:
        self._rings.pop(ring, None)
        self._views.clear()
        self._plans.clear()

    def restore(self, seeds: Sequence[int]) -> None:
        try:
            self.block.restore(seeds)
        except EnvsFailed as failed:
            raise BlockBroken(failed.errors) from None

    def keep_options(self, rows: Sequence[int], options: Sequence[Any]) -> None:
        self.block.keep_options(rows, options)

    def apply(self, rows: Sequence[int], function: Callable[..., Any], args: Sequence[Any]) -> list[Any]:
        """`function(env, *args[i])` for each env `rows[i]`. No two envs share an argument."""
        results, errors = [], {}
        for row, arguments in zip(rows, args, strict=True):
            self.words[RUNNING] = row
            try:
                own = copy_unless_shared(arguments) if len(rows) > 1 else arguments
                results.append(self.block.apply(row, function, own))
            except Exception as error:
                errors[row] = error
        if errors:
            raise EnvsFailed(errors)
        return results


class BlockBroken(EnvsFailed):
    """Raised by a call whose failure leaves envs unusable. It fails the worker, as a step's does."""


class _SleepMeter:
    """Finds out whether the envs mostly wait, on a simulator say. More workers would then pay."""

    _ENOUGH_NS = 200_000_000

    def __init__(self) -> None:
        self._last = -1, 0.0, 0
        self._wall_ns = self._asleep_ns = 0.0

    def sample(self, seq: int, wall_ns: int, envs: int) -> int:
        """Account for a slow step. Returns the percentage asleep once that is surely most, else 0."""
        usage = resource.getrusage(resource.RUSAGE_SELF)
        cpu_ns = 1e9 * (usage.ru_utime + usage.ru_stime)
        (last_seq, last_cpu_ns, last_waits), self._last = self._last, (seq, cpu_ns, usage.ru_nvcsw)
        if seq == last_seq + 1:
            self._wall_ns += wall_ns
            # Losing the core to another process also stops the CPU clock, but is not voluntary.
            if usage.ru_nvcsw - last_waits >= max(envs, 2):
                self._asleep_ns += wall_ns - (cpu_ns - last_cpu_ns)
        percent = int(100 * self._asleep_ns / self._wall_ns) if self._wall_ns > self._ENOUGH_NS else 0
        return percent if percent >= 75 else 0
