import re

from tests.support import ROOT, run_script


def test_the_controller_tracks_the_command_of_the_curriculum(tmp_path):
    out = run_script((ROOT / "examples/plain_robot.py").read_text(), tmp_path)
    first_error, _, last_error, last_speed = map(float, re.findall(r"\d+\.\d+", out))
    assert last_error < 0.2 < 1 < first_error
    assert 1.3 < last_speed < 1.6
