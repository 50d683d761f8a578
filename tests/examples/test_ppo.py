import json
import os
import shutil
import signal

import pytest
import torch

from examples import ppo
from tests.support import ROOT, assert_same, run_script


@pytest.fixture
def run(tmp_path):
    def run(*arguments):
        ppo.main([f"--out={tmp_path}", "--num-envs=16", "--num-workers=0", "--eval-episodes=5", *arguments])
        return json.loads((tmp_path / "result.json").read_text())

    return run


def test_learns_cartpole_and_stops_at_the_target(run, tmp_path, capsys):
    result = run("--target=150", "--steps=80000", "--num-workers=2", "--groups=2")
    assert result["curve"][0][1] < 40
    assert result["curve"][-1][1] >= 150
    assert result["mean_return"] >= 150
    assert result["steps"] < 80000
    assert result["seconds"].keys() == {"envs", "policy", "update"}
    assert f"mean return {result['mean_return']:.1f} over 5 episodes" in capsys.readouterr().out
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_learns_continuous_actions(run):
    result = run("--env=InvertedPendulum-v5", "--target=60", "--steps=60000")
    assert result["curve"][0][1] < 20
    assert result["mean_return"] >= 60


def test_resumes_after_ctrl_c_with_all_that_it_had(run, tmp_path, monkeypatch):
    def saved():
        state = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
        return state, (state["agent"], state["optimizer"]["state"], state["rng"])

    sent = []

    def interrupted(trainer, obs):
        if trainer.steps == 2048 and not sent:  # It finishes this rollout and its update.
            sent.append(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
        return trainer.agent.act(obs)

    with pytest.raises(SystemExit, match="to resume from"):
        run("--resume")
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(ppo.Trainer, "timed_policy", interrupted)
        run()
    before, tensors = saved()
    with pytest.raises(SystemExit, match="exists; pass --resume"):
        run()
    with pytest.raises(SystemExit, match="has the network"):
        run("--resume", "--width=8")

    run("--resume", "--steps=4096", "--seed=5")  # Nothing is left to do, so it saves what it loaded.
    torch.testing.assert_close(saved()[1], tensors, rtol=0, atol=0)
    assert_same(saved()[0]["normalizer"], before["normalizer"])

    result = run("--resume", "--steps=6000", "--num-envs=20")
    assert result["steps"] == saved()[0]["normalizer"]["returns"]["count"] == 4096 + 20 * 128
    assert list(map(tuple, result["curve"][:-1])) == before["curve"]


@pytest.mark.parametrize("env", ["Pendulum-v1", "Hopper-v5"])
def test_a_run_that_a_scheduler_stops_ends_as_one_that_it_did_not(env, tmp_path, monkeypatch):
    def arguments(name, workers):
        small = "--num-envs=6", "--horizon=40", "--steps=1440", "--eval-episodes=1", "--epochs=2"
        return [f"--env={env}", f"--out={tmp_path / name}", f"--num-workers={workers}", *small]

    def signalled(trainer, obs):
        if trainer.steps == 480:
            for pid in *trainer.collector.worker_pids, os.getpid():
                os.kill(pid, signal.SIGTERM)
        return trainer.agent.act(obs)

    ppo.main(arguments("whole", 0))
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(ppo.Trainer, "timed_policy", signalled)
        ppo.main(arguments("stopped", 2))
    assert torch.load(tmp_path / "stopped/checkpoint.pt")["steps"] == 720
    run_script(f"from examples import ppo; ppo.main({[*arguments('stopped', 3), '--resume']})", tmp_path)

    whole, resumed = (torch.load(tmp_path / name / "checkpoint.pt") for name in ("whole", "stopped"))
    torch.testing.assert_close(resumed["agent"], whole["agent"], rtol=0, atol=0)
    for key in "steps", "curve", "normalizer":
        assert_same(resumed[key], whole[key])


def test_resumes_from_a_checkpoint_of_the_first_release(run, tmp_path):
    released = ROOT / "tests/released/ppo_checkpoint_0_1_0.pt"
    shutil.copy(released, tmp_path / "checkpoint.pt")
    run("--resume", "--width=8", "--steps=1")
    old, new = torch.load(released), torch.load(tmp_path / "checkpoint.pt")
    torch.testing.assert_close((new["agent"], new["rng"]), (old["agent"], old["rng"]), rtol=0, atol=0)
    assert run("--resume", "--width=8", "--steps=3000")["steps"] == old["steps"] + 2048


def test_saves_all_but_envs_that_cannot_be_saved(run):
    with pytest.warns(UserWarning, match="a resumed run will begin new episodes.*LunarLander"):
        run("--env=LunarLander-v3", "--steps=1", "--horizon=4")
        assert run("--env=LunarLander-v3", "--steps=100", "--horizon=4", "--resume")["steps"] == 128
