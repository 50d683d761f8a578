def test_planning_beats_random_play(example):
    planned, random = (float(line.split(": ")[1]) for line in example("planning.py").splitlines())
    assert planned > random + 150
