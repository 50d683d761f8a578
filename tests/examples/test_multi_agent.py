import re


def test_naming_the_goal_pays(example):
    out = example("multi_agent.py")
    silent, talking = map(float, re.findall(r"-\d+\.\d", out))
    assert silent < 1.5 * talking < 0
