import json
import re
import threading

import numpy as np
import pytest
from gymnasium import spaces

from shmvec.bench.check_values import Inspector
from shmvec.cli.main import main

ENVS = "tests.cli.check_envs"


@pytest.fixture
def check(capfd):
    def run(env, *options):
        status = main(["check", env, "--json", "--steps", "50", *options])
        return status, json.loads(capfd.readouterr().out)

    return run


@pytest.mark.parametrize("env", ["CartPole-v1", "HalfCheetah-v5", "ALE/Pong-v5"])
def test_sound_envs_pass(check, env, request):
    if env != "CartPole-v1":
        request.getfixturevalue("forked_hosts")
    status, data = check(env)
    assert (status, data["errors"], data["steps"]) == (0, 0, 50)
    assert {result for name, result in data["checks"].items() if name != "resets"} == {"ok"}


@pytest.mark.usefixtures("forked_hosts")
@pytest.mark.parametrize("env", [f"{ENVS}:OldGym", "tests.server.batched_env:FNS"])
def test_another_dialect_passes_without_gymnasiums_checker(check, env):
    status, data = check(env, "--strict")
    assert (status, data["checks"]["shared state"], data["checks"]["gymnasium"]) == (0, "ok", "skipped")


@pytest.mark.parametrize(
    ("env", "name", "problem"),
    [
        ("OutOfBounds", "observations", r"observation\[1\] is 1.1, outside \[0, 1\], at step 11"),
        ("GlobalRandom", "seeds", r"first at step 1; it uses the global generator of `np.random`"),
        ("ProcessDependent", "seeds", "in another process, first at step 1$"),
        ("ClassCounter", "shared state", "with a second one in its process, at step 2"),
        ("SharedBuffer", "shared state", "in the first reset"),
        ("singleton", "shared state", "the same object"),
        ("NoSuperReset", "gymnasium", r"super\(\).reset"),
        ("Raises", "results", r"(?s)ZeroDivisionError.*check_envs.py.*in reward"),
        ("Crashes", "results", "exit status 3"),
        ("not_an_env", "factory", r"returned a dict[^\n]*$"),
    ],
)
def test_each_planted_error_is_found(check, env, name, problem, request):
    if env != "GlobalRandom":  # Two forks would draw the same numbers.
        request.getfixturevalue("forked_hosts")
    status, data = check(f"{ENVS}:{env}")
    errors = [finding for finding in data["findings"] if finding["severity"] == "error"]
    assert status == 1
    assert {finding["check"] for finding in errors} - {"gymnasium"} == {name} - {"gymnasium"}
    assert errors[0]["check"] == name and re.search(problem, errors[0]["problem"])
    assert errors[0]["fix"]


@pytest.mark.usefixtures("forked_hosts")
def test_a_hang_is_an_error_and_the_rest_is_skipped(check):
    status, data = check(f"{ENVS}:Hangs", "--timeout", "1")
    assert (status, data["checks"]["seeds"]) == (1, "skipped")
    assert "no answer within 1 s" in data["findings"][0]["problem"]


@pytest.mark.usefixtures("forked_hosts")
def test_a_recording_longer_than_the_timeout_is_not_taken_for_a_hang(check):
    status, data = check(f"{ENVS}:Plodding", "--steps", "10000", "--seconds", "60", "--timeout", "3")
    assert (status, data["findings"]) == (0, [])


@pytest.mark.usefixtures("forked_hosts")
def test_warnings_are_printed_with_their_fixes_and_fail_only_a_strict_run(check, capfd, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    assert main(["check", f"{ENVS}:unpicklable", "--steps", "30"]) == 0
    text = capfd.readouterr().out
    for pattern in (
        r"warning +factory +the factory cannot be pickled .*lock.*\n +Fix: Create that object inside",
        r'warning +fast path +observation\["mission"\] has no fixed size',
        r"info\['pose'\]\['room'\] is of type str",
        r"warning +seeds +seeding a used env again",
        r"warning +resets +a reset takes .*\n +Fix: .*batch_size",
        r"ok +shared state",
        "0 errors and 5 warnings in 30 steps",
    ):
        assert re.search(pattern, text), text
    assert check(f"{ENVS}:unpicklable", "--steps", "1", "--strict")[0] == 1


@pytest.mark.usefixtures("forked_hosts")
@pytest.mark.parametrize(
    ("env", "result", "problem"),
    [
        ("Sound", "exact", None),
        ("ByIndex", "exact", None),
        ("VectorReward", "exact", None),
        ("Unsaved", "cannot be saved", "Unsaved.rewards"),
        ("Forgetful", "differs", "other results, first in call 1"),
    ],
)
def test_a_restore_is_reported_and_never_changes_the_exit_status(check, env, result, problem):
    status, data = check(f"{ENVS}:{env}", "--strict")
    assert (status, data["findings"], data["restore"]["result"]) == (0, [], result)
    assert problem in data["restore"]["problem"] if problem else data["restore"]["problem"] is None


@pytest.mark.usefixtures("forked_hosts")
@pytest.mark.parametrize(
    "words",
    [
        "benchmarks/workloads.py:make_control_stack --env-kwargs env_id:Pendulum-v1",
        "PongNoFrameskip-v4 --env-wrapper gymnasium.wrappers.AtariPreprocessing "
        "--env-wrapper gymnasium.wrappers.FrameStackObservation stack_size:4",
    ],
)
def test_stacks_that_people_train_on_pass(check, words):
    status, data = check(*words.split())
    assert (status, data["checks"]["gymnasium"], data["checks"]["shared state"]) == (0, "ok", "ok")


@pytest.mark.usefixtures("forked_hosts")
def test_a_defect_beneath_a_wrapper_still_fails_gymnasiums_checker(check):
    status, data = check(f"{ENVS}:NoSuperReset", "--env-wrapper", "gymnasium.wrappers.NormalizeObservation")
    assert (status, data["checks"]["gymnasium"]) == (1, "error")


@pytest.mark.usefixtures("forked_hosts")
def test_every_env_of_a_list_is_tried(check):
    status, data = check(f"{ENVS}:unequal")
    (finding,) = data["findings"]
    assert status == 1 and finding["problem"].startswith("trying env 2 of the list failed: its spaces are")


def test_an_unknown_env_is_one_line(check):
    assert "unknown env id" in check("Nowhere-v0")[1]["error"]


SPACE = spaces.Dict(xy=spaces.Box(-np.inf, np.inf, (2,), np.float32), cell=spaces.Discrete(3))
XY = np.zeros(2, np.float32)


@pytest.mark.parametrize(
    ("change", "severity", "problem"),
    [
        ({"obs": {"xy": XY}}, "error", r'observation\["cell"\] is missing'),
        ({"obs": {"xy": XY[:1], "cell": 0}}, "error", r"has shape \(1,\)"),
        ({"obs": {"xy": XY + np.nan, "cell": 0}}, "error", r'\["xy"\]\[0\] is nan'),
        ({"obs": {"xy": XY, "cell": 3}}, "error", r"is 3, outside Discrete\(3\)"),
        ({"obs": {"xy": np.zeros(2), "cell": 0}}, "warning", "is float64, so it is converted"),
        ({"reward": np.nan}, "error", "the reward is nan"),
        ({"reward": XY}, "error", "must be one number"),
        ({"terminated": None}, "error", "terminated is None"),
        ({"info": []}, "error", "the info is a list"),
        ({"info": {"lock": threading.Lock()}}, "error", "cannot be pickled"),
        ({"info": {"frame": np.zeros(5000)}}, "warning", "40,000 bytes"),
        ({"info": {"a": np.zeros(3000), "b": np.zeros(3000)}}, "warning", "pickled whole"),
    ],
)
def test_a_defect_in_a_step_is_reported_once(change, severity, problem):
    sound = {"obs": {"xy": XY, "cell": 0}, "reward": 1, "terminated": np.False_, "truncated": 0, "info": {}}
    inspector = Inspector(SPACE, spaces.Discrete(2))
    for result in sound, sound | change, sound | change:
        inspector.step(**result, when="now")
    (finding,) = inspector.findings
    assert finding.severity == severity and re.search(problem, finding.problem)


def test_infos_whose_keys_never_repeat_give_few_findings():
    inspector = Inspector(spaces.Discrete(1), spaces.Discrete(1))
    for step in range(100):
        inspector.step(0, 0.0, False, False, {f"event {step}": "text" if step > 50 else 1}, "now")
    assert "combinations" in inspector.findings[0].problem
    assert len(inspector.findings) == 8
