import json

from shmvec.cli.main import main


def test_check_passes_a_wrapped_env_that_has_a_mask(capfd):
    wrapper = "--env-wrapper", "gymnasium.wrappers.TimeLimit", "max_episode_steps:5"
    status = main(["check", "Taxi-v3", *wrapper, "--steps", "20", "--json"])
    data = json.loads(capfd.readouterr().out)
    assert (status, data["findings"], data["action_mask"]) == (0, [], True)
