from examples import self_play


def test_learns_to_beat_random_play(capsys):
    """Random play wins half of these games."""
    wins = self_play.main(["--steps=12000", "--num-envs=32", "--eval-games=100", "--num-workers=1"])
    assert wins > 0.7
    assert f"won {wins:.0%} of 100 games" in capsys.readouterr().out
