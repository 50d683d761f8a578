import json
import signal

import pytest
import torch

from examples import ppo
from tests.support import assert_same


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

    def interrupted(trainer, obs):
        if trainer.steps == 4096:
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
