import re

from tests.support import ROOT, run_script


def test_it_balances_as_a_serial_run_does(tmp_path):
    out = run_script((ROOT / "examples/gymnasium_vector.py").read_text(), tmp_path)
    episodes, mean_return = map(int, re.findall(r"\d+", out))
    assert episodes >= 8 and mean_return > 400
    assert out.endswith("serial run: True\n")
