import re


def test_the_controller_tracks_the_command_of_the_curriculum(example):
    out = example("plain_robot.py")
    first_error, _, last_error, last_speed = map(float, re.findall(r"\d+\.\d+", out))
    assert last_error < 0.2 < 1 < first_error
    assert 1.3 < last_speed < 1.6
