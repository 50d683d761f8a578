import re

from tests.support import ROOT, run_script


def test_it_learns_the_shortest_way(tmp_path):
    out = run_script((ROOT / "examples/driver.py").read_text(), tmp_path)
    exploring, exploiting = map(float, re.findall(r"\d+\.\d", out))
    assert exploring > 15 and exploiting == 5
