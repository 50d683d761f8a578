"""The first part of every wait: a brief spin on a shared counter."""

from os import sched_yield
from time import perf_counter_ns

#: Long enough to bridge a cheap policy; any longer starves the learner once processes outnumber cores.
SPIN_NS = 300_000

_LATE_NS = 300_000  # Noticing a counter later than this is lost time.
_TOO_MUCH_NS = 10_000_000  # So much lost time means that the core has a rival.
_REST_NS = 250_000_000


class Spinner:
    """Yields the core while it watches, unless that has been losing time.

    A yield hands an unrelated busy process a whole time slice, whereas a sleeper that is woken takes
    the core from it. So a spinner that keeps coming back late takes a rest, in which it never yields.
    """

    def __init__(self) -> None:
        self._lost = self._late_at = self._rest_until = 0

    def until(self, words: memoryview, index: int, target: int) -> int:
        """Watch `words[index]` for a moment, or until it reaches `target`. Returns the last value seen.

        The next word says when it was raised.
        """
        if self._rest_until and self.is_resting():
            return words[index]
        sched_yield()  # Not counted: whoever is awaited may share this core, and do all its work now.
        if (seen := words[index]) < target:
            deadline = perf_counter_ns() + SPIN_NS
            while (seen := words[index]) < target:
                if perf_counter_ns() > deadline:
                    return seen
                sched_yield()
        if perf_counter_ns() - words[index + 1] > _LATE_NS:
            self.came_back(words[index + 1])
        return seen

    def is_resting(self) -> bool:
        if self._rest_until and (now := perf_counter_ns()) > self._rest_until:
            self._rest_until, self._late_at = 0, now  # Resume spinning, but keep the accumulated delay.
        return bool(self._rest_until)

    def came_back(self, wanted_at: int) -> None:
        """Account for a yield. The accumulated delay shrinks by an eighth of the time that passes."""
        now = perf_counter_ns()
        if now - wanted_at > _LATE_NS:
            late = min(now - wanted_at, _TOO_MUCH_NS // 5)  # One hiccup counts for little.
            self._lost = min(max(self._lost - (now - self._late_at) // 8, 0) + late, _TOO_MUCH_NS)
            self._late_at = now
            if self._lost == _TOO_MUCH_NS:
                self._rest_until = now + _REST_NS
