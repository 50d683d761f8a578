from functools import partial

import numpy as np
import pytest
import torch

import shmvec
from examples import recurrent_ppo
from tests.examples.logs import scalars


def test_learns_to_remember_the_sign(tmp_path, capsys):
    settings = "--corridor=2 --horizon=8 --steps=10240 --eval-episodes=50 --num-workers=0"
    assert recurrent_ppo.main([f"--out={tmp_path}", *settings.split()]) >= 0.8
    rates = scalars(tmp_path)["episodes/success_rate"]
    assert rates[512] < 0.5 and rates[10240] > 0.8
    assert "of 50 episodes" in capsys.readouterr().out


@pytest.mark.parametrize("feed_forward", [False, True])
def test_only_the_recurrent_network_depends_on_earlier_observations(feed_forward):
    agent, obs = recurrent_ppo.Agent(5, 6, 8, feed_forward), torch.zeros(2, 2, 5)
    obs[0, 0, 0] = obs[0, 1, 1] = 1
    h = agent.replay(obs, agent.blank_state(2), torch.zeros(2, 2, dtype=torch.bool))
    assert torch.allclose(h[1, 0], h[1, 1]) == feed_forward


def test_the_learner_has_the_states_with_which_the_policy_acted():
    torch.manual_seed(0)
    args = recurrent_ppo.parse_args(["--num-envs=8", "--minibatch=3", "--epochs=1", "--lam=0"])
    env_fns = [partial(recurrent_ppo.make_env, 4)] * 8
    with shmvec.RolloutCollector(env_fns, 25, seed=0, groups=2, context=True, num_workers=0) as collector:
        trainer = recurrent_ppo.Trainer(args, collector)
        collector.collect(trainer.act)
        rollout = collector.collect(trainer.act)
    assert not rollout.is_first[0].all() and rollout.terminated.any()

    # An episode that the time limit cut, and that lies wholly in this rollout.
    _, returns = trainer.estimate(rollout)
    (ends, envs), agent = rollout.final_index, trainer.agent
    t, env = ends[-1], envs[-1]
    assert rollout.is_first[t - 19, env]
    obs = torch.from_numpy(np.concatenate([rollout.obs[t - 19 : t + 1, env], rollout.final_obs[-1:]]))
    h = agent.replay(obs[:, None], agent.blank_state(1), torch.zeros(21, 1, dtype=torch.bool))
    assert returns[t, env] == pytest.approx(args.gamma * agent.value(h[-1]).item(), abs=1e-6)

    trainer.optimizer.param_groups[0]["lr"] = 0
    assert abs(trainer.update(rollout)["kl"]) < 1e-7
