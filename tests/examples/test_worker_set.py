def test_it_solves_cartpole(example):
    local = example("worker_set.py").splitlines()
    returns = [float(line.split()[-1]) for line in local[:-1]]
    assert returns[0] < 50 and returns[-1] >= 475 and local[-1] == "solved"
