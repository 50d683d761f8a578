"""What a client and a worker agree on. docs/architecture.md tells the whole story.

Each link has a control segment of 64-bit words. Every word has one writer, and words that are written
at different moments lie 128 bytes apart, as CPUs fetch cache lines in pairs.
"""

from enum import IntEnum

# Written by the client.
ISSUED = 0  #: The sequence number of the last job in the queue. The first job is number 1.
ISSUED_AT = 1  #: When that was, by `perf_counter_ns`. It tells a `Spinner` how late it is.

# Written by the supervisor, once at most. So it can share that cache line.
DISMISSED = 2  #: Leave this link after the job in hand, whatever the client does.

# Written by the worker as a job ends.
FINISHED = 16  #: The sequence number of the last job done. A job that fails never gets here.
FINISHED_AT = 17  #: When that was.
MAILED = 18  #: How many messages it has sent. They precede the end of their job.

# Written by the worker as it goes, and read only for reports.
STARTED = 32  #: The sequence number of the last job begun.
RUNNING = 33  #: The row of the env that it is inside.
BEATS = 34  #: Raised by long jobs, to show that they are not hung.
STEPS = 35  #: Env steps taken.
BUSY_NS = 36  #: Time spent inside jobs.
ASLEEP = 37  #: The percentage of that time which its envs spend asleep, once that is known to be most.
REBUILDING = 38  #: 1 while it builds an env anew, which `start_timeout` bounds.

# The job queue, written by the client: two words for each job, the order and the ticket.
QUEUE = 48
DEPTH = 128
CONTROL_BYTES = 8 * (QUEUE + 2 * DEPTH)

# An order is one kind, any flags, and for a step or reset its destination.
STEP, RESET, CALL = 1, 2, 4
SOME = 8  #: Not for all of the worker's envs, but for those that the board marks with the job's ticket.
REQUEST = 16  #: A message goes with it, tagged with its sequence number.
BELL = 32  #: Ring the bell when done: the client waits for whichever worker is first.
FLAGS = 63
FORMAT, SLOT, RING = 6, 14, 40  #: The bits at which the parts of a destination begin.
MOST_SLOTS = 1 << (RING - SLOT)


def destination(ring: int, slot: int, action_format: int = 0) -> int:
    return ring << RING | slot << SLOT | action_format << FORMAT


def parse_destination(order: int) -> tuple[int, int, int]:
    return order >> RING, (order >> SLOT) % MOST_SLOTS, (order >> FORMAT) % (1 << (SLOT - FORMAT))


# A worker tags a reply with its job's sequence number, an error reply with the negative of that, and
# anything else with NOTICE: ("schema", form); ("rebuild", count, reports) before it rebuilds an env
# that raised; or ("failure", reports) as its last message.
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
