"""Sends a real SIGINT at each place, in turn, where Python runs signal handlers."""

import dis
import os
import signal
import sys

_CHECKED_AFTER = {code for name, code in dis.opmap.items() if name.startswith(("CALL", "JUMP_BACKWARD"))}


class Interrupter:
    """Those places are the start of a function, the return from a call, and the end of a loop's round."""

    def __init__(self, *files):
        """Only code in files whose path contains one of `files` is interrupted."""
        self.files, self.visited, self.pid = files, set(), os.getpid()

    def run(self, function):
        """Interrupt `function` at the first place not yet visited. Returns that place, or None."""
        self.place = None
        sys.settrace(self._enter)
        try:
            # A tracer that raises in an `except` leaves that exception current. A generator contains that.
            next(function() for _ in [0])
        except KeyboardInterrupt:
            pass
        else:
            assert self.place is None, f"the interrupt at {self.place} was lost"
        finally:
            sys.settrace(None)
        return self.place

    def _enter(self, frame, *_):
        if not any(part in frame.f_code.co_filename for part in self.files):
            return None
        frame.f_trace_opcodes, checked = True, False

        def trace(frame, event, _):
            nonlocal checked
            if event == "opcode":
                if checked:
                    self._visit(frame)
                checked = frame.f_code.co_code[frame.f_lasti] in _CHECKED_AFTER
            elif event == "exception":
                checked = False
            return trace

        self._visit(frame)
        return trace

    def _visit(self, frame):
        caller = frame.f_back
        key = frame.f_code, frame.f_lasti, caller.f_code, caller.f_lasti
        if self.place is None and key not in self.visited and os.getpid() == self.pid:
            self.visited.add(key)
            self.place = f"{frame.f_code.co_qualname}:{frame.f_lineno}, from {caller.f_code.co_qualname}"
            signal.raise_signal(signal.SIGINT)
