import re


def test_ppo_learns_to_balance(example):
    out = example("sb3_ppo.py")
    before, after = map(int, re.findall(r"\d+", out))
    assert before < 40 and after > 100
