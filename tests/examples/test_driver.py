import re


def test_it_learns_the_shortest_way(example):
    out = example("driver.py")
    exploring, exploiting = map(float, re.findall(r"\d+\.\d", out))
    assert exploring > 15 and exploiting == 5
