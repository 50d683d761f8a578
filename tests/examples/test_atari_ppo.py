import math

import gymnasium as gym
import numpy as np
import pytest
import torch

import shmvec
from examples import atari_ppo
from tests.examples.logs import scalars

GAME = "ALE/Asterix-v5"  # Random play soon loses its three lives, and each reward is 50.


def test_logs_the_score_of_a_whole_game(tmp_path, monkeypatch, capsys):
    actions, act = [], atari_ppo.Agent.act

    def recorded(agent, stacks):
        answer = act(agent, stacks)
        actions.append(answer[0].item())
        return answer

    monkeypatch.setattr(atari_ppo.Agent, "act", recorded)
    torch.set_num_threads(1)
    settings = f"--env={GAME} --num-envs=1 --steps=384 --epochs=1 --num-workers=0 --device=cpu"
    atari_ppo.main([f"--out={tmp_path}", *settings.split()])

    with gym.wrappers.AtariPreprocessing(gym.make(GAME, frameskip=1)) as env:
        env.reset(seed=0)
        rewards, lives, is_over = [], set(), False
        while not is_over:
            _, reward, is_over, _, info = env.step(actions[len(rewards)])
            rewards.append(reward)
            lives.add(info["lives"])
    log = scalars(tmp_path)
    assert lives >= {3, 2, 1}
    assert log["games/score"][math.ceil(len(rewards) / 128) * 128] == sum(rewards)
    assert 0 < max(log["lives/clipped_return"].values()) < 50 <= sum(rewards)
    assert f"mean score {np.mean([*log['games/score'].values()]):.1f}" in capsys.readouterr().out
    assert "actor.weight" in torch.load(tmp_path / "agent.pt")


def test_the_learner_has_the_stacks_that_the_policy_saw():
    def make_env():
        return gym.wrappers.TimeLimit(atari_ppo.make_env(GAME), 12)

    torch.set_num_threads(1)
    torch.manual_seed(0)
    args = atari_ppo.parse_args(["--num-envs=2", "--epochs=1", "--lr=0", "--lam=0", "--device=cpu"])
    with shmvec.RolloutCollector(
        [make_env] * 2, 8, seed=0, frame_stack=4, device="cpu", num_workers=0
    ) as collector:
        trainer = atari_ppo.Trainer(args, collector)
        torch.nn.init.normal_(trainer.agent.actor.weight)  # Or every action would be about as likely.
        collector.collect(trainer.agent.act)
        rollout = collector.collect(trainer.agent.act)
    _, returns = trainer.estimate(rollout)
    _, final_values = trainer.agent(rollout.final_obs)
    assert returns[3].tolist() == pytest.approx((args.gamma * final_values).tolist(), abs=1e-6)
    assert abs(trainer.update(rollout)["kl"]) < 1e-7
