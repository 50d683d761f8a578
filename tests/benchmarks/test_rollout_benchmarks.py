from benchmarks import ppo, rollout_memory, rollouts


def test_the_memory_benchmark_sees_both_rollouts_and_the_fixed_costs(capsys):
    assert rollout_memory.main(["--horizon=4", "--num-envs=2", "--rollouts=3"]) == 1
    two_rollouts = 2 * 4 * 2 * 4 * 84 * 84 / 1e6
    assert f"{two_rollouts:.3f}" in (out := capsys.readouterr().out)
    assert "MISSED" in out


def test_the_memory_benchmark_sees_one_rollout_of_single_frames(capsys):
    assert rollout_memory.main(["--frame-stack", "--horizon=64", "--num-envs=2"]) == 0
    assert f"{64 * 2 * 84 * 84 / 2**20:.3f}" in capsys.readouterr().out


def test_the_speed_benchmark_judges_each_row(capsys):
    rows = ["batch_size-straggler", "async-cartpole"]
    status = rollouts.main(["--rows", *rows, "--rounds=1", "--slice=0.01", "--horizon=4"])
    out = capsys.readouterr().out
    assert all(row in out for row in rows) and status == ("MISSED" in out)


def test_a_run_that_is_too_slow_is_a_miss():
    assert ppo.learn(ppo.Goal("CartPole-v1", 475, 0.05, 1), seed=0)[1::2] == ("not reached", False)
