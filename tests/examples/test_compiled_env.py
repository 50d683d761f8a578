import re


def test_the_controller_parks_the_puck_unless_the_wind_is_strong(example):
    calm, stormy = map(int, re.findall(r"parked in (\d+)%", example("compiled_env.py")))
    assert calm == 100
    assert stormy < 60
