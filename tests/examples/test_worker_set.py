from tests.cluster.isolation import seen_on_ray


def test_it_solves_cartpole_and_ray_gives_the_same_numbers(example):
    local = example("worker_set.py").splitlines()
    returns = [float(line.split()[-1]) for line in local[:-1]]
    assert returns[0] < 50 and returns[-1] >= 475 and local[-1] == "solved"
    assert seen_on_ray()["example"] == local[:3]
