import re

from tests.support import ROOT, run_script


def test_naming_the_goal_pays(tmp_path):
    out = run_script((ROOT / "examples/multi_agent.py").read_text(), tmp_path)
    silent, talking = map(float, re.findall(r"-\d+\.\d", out))
    assert silent < 1.5 * talking < 0
