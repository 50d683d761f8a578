import numpy as np
import pytest
import torch
from mpe2 import simple_spread_v4

import shmvec
from examples import mappo
from tests.examples.logs import scalars


def test_trains_and_logs(tmp_path, capsys):
    settings = "--num-envs=4 --steps=800 --eval-episodes=2 --num-workers=1"
    trained, random = mappo.main([f"--out={tmp_path}", *settings.split()])
    assert f"mean return {trained:.1f}, against {random:.1f}" in capsys.readouterr().out
    log = scalars(tmp_path)
    assert list(log["episodes/return"]) == list(range(100, 900, 100))
    assert all(-60 < value < -10 for value in log["episodes/return"].values())
    assert log["update/value_loss"][800] < log["update/value_loss"][100] / 2


def test_each_agent_learns_from_its_own_steps_and_the_final_state():
    torch.manual_seed(0)
    args = mappo.parse_args(["--num-envs=2", "--horizon=30", "--epochs=1", "--lam=0"])
    with shmvec.RolloutCollector([simple_spread_v4.parallel_env] * 2, 30, seed=0, num_workers=0) as collector:
        trainer = mappo.Trainer(args, collector)
        torch.nn.init.normal_(trainer.team.actor[-1].weight)  # Or every action would be about as likely.
        rollout = collector.collect(trainer.team.act)

    (env := simple_spread_v4.parallel_env()).reset(seed=1)
    for t in range(25):
        _, rewards, *_ = env.step({agent: rollout.actions[agent][t, 1] for agent in env.agents})
    final_values = trainer.team.critic(torch.from_numpy(env.state())).detach().numpy()
    _, returns = trainer.estimate(rollout)
    assert returns[24, 1].numpy() == pytest.approx(
        np.array([*rewards.values()]) + args.gamma * final_values, abs=1e-5
    )

    trainer.optimizer.param_groups[0]["lr"] = 0
    assert abs(trainer.update(rollout)["kl"]) < 1e-7
