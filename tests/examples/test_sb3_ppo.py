import re

from tests.support import ROOT, run_script


def test_ppo_learns_to_balance(tmp_path):
    out = run_script((ROOT / "examples/sb3_ppo.py").read_text(), tmp_path)
    before, after = map(int, re.findall(r"\d+", out))
    assert before < 40 and after > 100
