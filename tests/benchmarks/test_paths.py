import dataclasses
import math

import pytest

from benchmarks import paths

QUICK = ["--rounds=1", "--slice=0.01", "--num-workers=0", "--many-workers=3"]


def test_every_row_is_measured(capsys):
    status = paths.main(QUICK)
    out = capsys.readouterr().out
    assert [line.split()[1] for line in out.splitlines()[4:]] == list(paths.ROWS)
    assert status == ("MISSED" in out)


@pytest.mark.parametrize(
    ("row", "target", "status"),
    [
        ("collect-null", 0, 0),
        ("collect-null", math.inf, 1),
        ("caller-cost", math.inf, 0),
        ("caller-cost", 0, 1),
    ],
)
def test_the_status_tells_of_a_miss(monkeypatch, row, target, status):
    monkeypatch.setitem(paths.ROWS, row, dataclasses.replace(paths.ROWS[row], target=target))
    assert paths.main([*QUICK, "--rows", row]) == status
