"""What a client and a worker agree on. docs/architecture.md tells the whole story.

Each link has a control segment of 64-bit words. Every word has one writer, and words that are written
at different moments lie 128 bytes apart, as CPUs fetch cache lines in pairs.
"""

from enum import IntEnum

# Written by the client.
ISSUED = 0  #: How many orders it has put in the queue.
ISSUED_AT = 1  #: When the last was, by `perf_counter_ns`. It tells a `Spinner` how late it is.

# Written by the supervisor, once at most. So it can share that cache line.
DISMISSED = 2  #: Leave this link after the order in hand, whatever the client does.

# Written by the worker as an order ends. One that fails never gets here.
DONE = 16  #: The number of that order's ticket.
DONE_AT = 17  #: When that was.
FINISHED = 18  #: How many orders it has finished. It is written before DONE.
MAILED = 19  #: How many messages it has sent. They precede the end of their order.

# Written by the worker as it goes, and read only for reports.
STARTED = 32  #: How many orders it has begun.
RUNNING = 33  #: The row of the env that it is inside.
BEATS = 34  #: Raised by long calls, to show that they are not hung.
STEPS = 35  #: Env steps taken.
BUSY_NS = 36  #: Time spent on orders.
STARTING = 37  #: Above 0 while it builds envs, imports or compiles, which `start_timeout` bounds.

# The queue, written by the client. Order n has two words at `n % DEPTH`: itself, and its ticket's number.
QUEUE = 48
DEPTH = 128
CONTROL_BYTES = 8 * (QUEUE + 2 * DEPTH)

# An order is one kind, any flags, and for a step or reset its destination.
STEP, RESET, CALL = 1, 2, 4
SOME = 8  #: Not for all of the worker's envs, but for those that the step buffers mark with its number.
REQUEST = 16  #: A message goes with it, tagged with its place in the queue.
BELL = 32  #: Ring the bell when done: the client waits for whichever worker is first.
SETUP = 64  #: A call that nobody waits for. Its number is that of the order before it, and it has no reply.
RELAY = 128  #: First wake the `FAN_OUT` workers that the client has left to this one.
FLAGS = 255
FORMAT, SLOT, RING = 8, 16, 42  #: The bits at which the parts of a destination begin.
MOST_SLOTS = 1 << (RING - SLOT)
FAN_OUT = 4


def destination(ring: int, slot: int, action_format: int = 0) -> int:
    return ring << RING | slot << SLOT | action_format << FORMAT


def parse_destination(order: int) -> tuple[int, int, int]:
    return order >> RING, (order >> SLOT) % MOST_SLOTS, (order >> FORMAT) % (1 << (SLOT - FORMAT))


# A worker tags a reply with its ticket's number, an error reply with the negative of that, and anything else
# with NOTICE: ("schema", form); ("rebuild", count, reports) before it rebuilds an env that raised;
# ("asleep", percent); ("setup failed", reports); or ("failure", reports) as its last message.
NOTICE = 0


class Line(IntEnum):
    """The tags of messages between a supervisor and a worker."""

    LAUNCH = 1
    BUILDING = 2
    BUILT = 3
    FAILED = 4
    ATTACH = 5
    ATTACHED = 6
    CLOSE = 7
    CLOSING = 8  #: With the row whose `close` begins, or the number of envs once all are closed.

    # The worker may send these at any time.
    LOG = 9  #: A log record.
    SOURCE = 10  #: That of one of the user's modules, which it has imported.
    SETTINGS = 11  #: The values in those modules.
    FETCH = 12  #: The name of a class or function of the script, with a channel for the answer.
