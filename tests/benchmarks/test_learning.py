from benchmarks import learning
from tests.examples.conftest import torch_as_it_was  # noqa: F401


def test_policies_that_have_hardly_trained_miss_their_targets(capsys):
    assert learning.main(["--seeds=0", "--steps=1", "--eval-episodes=10"]) == 1
    rows = [line.strip("| ") for line in capsys.readouterr().out.splitlines() if "seed 0" in line]
    verdicts = {row.partition(",")[0]: row.split()[-1] for row in rows}
    assert list(verdicts) == ["recurrent", "feed-forward", "mappo"]
    assert verdicts["recurrent"] == verdicts["mappo"] == "MISSED"
