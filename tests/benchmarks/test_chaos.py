import json
import subprocess
import sys

import pytest

from benchmarks.chaos.__main__ import SUBJECTS
from benchmarks.chaos.envs import RESET, State
from benchmarks.chaos.model import Row, SerialModel
from tests.support import ROOT

FIRST = State(0, life=1)


def test_a_short_chaos_run():
    command = [sys.executable, "-m", "benchmarks.chaos", f"--faults={12 * len(SUBJECTS)}", "--step-timeout=1"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [counts["subject"] for counts in lines] == [*SUBJECTS, "total"]
    for counts in lines:
        assert min(counts[name] for name in ("kill", "stop", "interrupt", "restarts", "rows checked")) > 0


def row_of(state, **changes):
    return Row(0, state.obs(), state.action, False, False, None, False, state.info())._replace(**changes)


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        (row_of(FIRST.after(4)), "stale step"),
        (row_of(FIRST.after(5).after(5)), "stale step"),
        (row_of(State(0, life=2).after(5)), "stale step"),
        (row_of(FIRST.after(5), obs=FIRST.after(5).obs()[::-1]), "torn"),
        (row_of(FIRST.after(5), reward=4), "reward or flag"),
        (row_of(FIRST.after(5), info={}), "info"),
        (row_of(FIRST.after(5), final_obs=FIRST.obs()), "final observation"),
        (row_of(FIRST.after(RESET), reward=0, truncated=True, restarted=True), "restart that was none"),
    ],
)
def test_the_model_refuses_a_wrong_row(row, problem):
    with pytest.raises(AssertionError, match=problem):
        SerialModel([FIRST.obs()]).check(row, 5)


def test_the_model_allows_a_dropped_step_to_have_happened_or_not():
    for before, steps in (FIRST, 1), (FIRST.after(3), 2):
        model = SerialModel([FIRST.obs()])
        model.drop(0, 3)
        assert model.check(row_of(before.after(5)), 5) == steps
