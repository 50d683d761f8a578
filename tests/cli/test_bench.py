import copy
import json
import subprocess
import sys

import pytest

from shmvec.bench.lineup import LABELS, SB3
from shmvec.bench.measure import PAUSE_SECONDS
from shmvec.bench.plan import make_plan
from shmvec.bench.sizing import EnvCost
from shmvec.cli import bench, bench_view
from shmvec.cli.loading import load
from shmvec.cli.main import main
from shmvec.cli.report import Report
from shmvec.errors import ShmvecError

ENVS = "tests.cli.bench_envs"
GIB = 1 << 30
CHEAP = EnvCost(process_bytes=50 << 20, env_bytes=20_000, start_seconds=5e-4, step_seconds=2e-5)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """One real run, with SB3, of an env that prints, costs nothing and has an accelerated layer."""
    plot = tmp_path_factory.mktemp("bench") / "plot.png"
    options = "--num-envs", "1", "--seconds", "1", "--json", "--profile", "--plot", plot
    options += "--trace", plot.with_name("trace.json")
    command = sys.executable, "-m", "shmvec", "bench", f"{ENVS}:noisy_stack", *options
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr, plot


def test_json_has_every_contender_and_stdout_has_nothing_else(finished):
    data, stderr, plot = finished
    assert (data["format"], data["version"], data["num_envs"], data["workers"]) == ("shmvec-bench", 1, 1, 1)
    assert data["absent"] == {}
    assert list(data["contenders"]) == list(LABELS)
    for name, row in data["contenders"].items():
        rate = row["steps_per_second"]
        assert 0 < rate["low"] <= rate["median"] <= rate["high"]
        assert "ceiling" in name or 0 < row["p50_seconds"] <= row["p99_seconds"]
    assert sum(data["time_split"].values()) == pytest.approx(1)
    assert data["in_process_is_faster"] == (data["contenders"]["sync"]["shmvec_ratio"]["median"] < 1)
    assert "from Python" in stderr and "from C" in stderr
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_the_trace_shows_steps_and_waits(finished):
    events = json.loads(finished[2].with_name("trace.json").read_text())["traceEvents"]
    assert {"step", "wait"} <= {event["name"] for event in events}


def test_json_has_the_profile_and_what_is_accelerated(finished):
    data = finished[0]
    assert data["accelerated"] == ["ClipAction"]
    assert [layer["name"] for layer in data["profile"]["layers"]] == ["ClipAction", "Thrice", "Burner"]
    assert data["other_load_during"] >= 0 and isinstance(data["machine_is_busy"], bool)


@pytest.fixture
def shown(finished, monkeypatch, capsys):
    def show(ratios=None, **changes):
        data = copy.deepcopy(finished[0]) | {"machine_is_busy": False} | changes
        for name, ratio in (ratios or {}).items():
            data["contenders"][name]["shmvec_ratio"]["median"] = ratio
        monkeypatch.setattr(bench, "run", lambda args: Report(data, bench_view.describe(data)))
        monkeypatch.setenv("COLUMNS", "200")
        assert main(["bench", "any"]) == 0
        return capsys.readouterr().out

    return show


@pytest.mark.parametrize("faster", [False, True])
def test_table_shows_every_row_and_advises(shown, faster):
    text = shown(env="[bold]x:y", in_process_is_faster=faster, absent={"async": "failed: z"})
    assert all(label in text for label in LABELS.values())
    assert "[bold]x:y" in text and "AsyncVectorEnv failed: z" in text and "% transport" in text
    assert ("Staying in-process is faster" in text) == faster and "machine is busy" not in text


def test_a_busy_machine_is_named_in_place_of_the_verdicts(shown):
    text = shown(machine_is_busy=True, other_load_during=999, in_process_is_faster=True)
    assert "The machine is busy: other programs kept 999.0 cores busy" in text
    assert "transport" not in text and "in-process" not in text


def test_a_speed_above_the_ceiling_is_explained(shown):
    text = shown({"shmvec_plain": 2.5, "lockstep_ceiling": 2.25})
    assert "Acceleration gives 2.50 times" in text and "Without it, shmvec has 0.90 of the speed" in text
    assert "can pass the ceilings" in shown({"lockstep_ceiling": 30}, accelerated=[])


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"next": 1}, "Work next on Thrice"),
        ({"next": "resets"}, "Work next on resets"),
        ({"next": None, "episode_steps": None}, "no episode ended.\nNearly all of the time"),
        (None, "There is no profile"),
    ],
)
def test_the_profile_ends_with_what_to_work_on(finished, shown, changes, expected):
    assert expected in shown(profile=changes and finished[0]["profile"] | changes)


@pytest.mark.parametrize(
    ("words", "status", "expected"),
    [
        (["Cartpole-v1"], 1, "Did you mean: `CartPole`"),
        (["no_such_module:make"], 1, "cannot import no_such_module"),
        (["envs/mine.py:make"], 1, "there is no file"),
        ([f"{ENVS}:absent"], 1, "has no 'absent'"),
        (["os:sep"], 1, "name a function"),
        (["builtins:object"], 1, "object"),
        ([f"{ENVS}:needs_package"], 1, 'pip install "box3d"'),
        ([f"{ENVS}:crashes"], 1, "the env crashed"),
        (["CartPole-v1", "--num-envs", "0"], 2, "--num-envs: expected a whole number of 1 or more"),
        (["CartPole-v1", "--seconds", "nan"], 2, "--seconds: expected a number"),
        (["CartPole-v1", "--plot", "no/such/a.png"], 2, "does not exist"),
        (["CartPole-v1", "--plot", "a.txt"], 2, ".png"),
        (["CartPole-v1", "--trace", "."], 2, "is a folder"),
        (["CartPole-v1", "--num-envs", "2", "--workers", "3"], 2, "--workers 3 is more than the 2 envs"),
        ([], 2, "ENV"),
    ],
)
@pytest.mark.usefixtures("forked_hosts")
def test_bad_input_gives_one_line_and_one_object(capfd, words, status, expected):
    assert main(["bench", *words, "--json"]) == status
    out, err = capfd.readouterr()
    assert expected in err and err.count("\n") == 1
    assert json.loads(out) == {"error": err.removeprefix("shmvec: ").strip()}


@pytest.mark.usefixtures("forked_hosts")
def test_an_env_that_raises_gives_one_line_and_its_traceback_on_request(capfd):
    assert main(["bench", f"{ENVS}:raises"]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith("shmvec: KeyError: 'no such level'") and "in raises; --traceback" in line
    assert main(["bench", f"{ENVS}:raises", "--traceback"]) == 1
    assert 'raise KeyError("no such level")' in capfd.readouterr().err


def test_plot_without_matplotlib_is_refused_before_measuring(capfd, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert main(["bench", "CartPole-v1", "--plot", str(tmp_path / "a.png")]) == 1
    assert "pip install matplotlib" in capfd.readouterr().err


@pytest.mark.parametrize("name", ["CartPole-v1", "CartPole", "gymnasium.envs:CartPole-v1"])
def test_ids_load(name):
    assert load(name).factories[0]().spec.id == "CartPole-v1"


def test_a_factory_loads_from_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "bench_local.py").write_text("class Maker:\n    make = staticmethod(lambda: 'made')\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert load("bench_local:Maker.make").factories[0]() == "made"


def plan(cost=CHEAP, **changes):
    options = {"num_envs": None, "workers": None, "seconds": 14, "cores": 2, "memory": 8 * GIB}
    return make_plan(cost, [name for name in LABELS if name != "shmvec_plain"], **options | changes)


@pytest.mark.parametrize("seconds", [5, 14, 100])
def test_the_plan_takes_the_time_it_is_given(seconds):
    made = plan(seconds=seconds)
    assert (made.num_envs, made.workers, made.skipped) == (64, 2, {})
    assert made.rounds >= 11
    assert made.rounds * len(made.names) * (made.slice_seconds + PAUSE_SECONDS) == pytest.approx(seconds)


@pytest.mark.parametrize(
    ("cost", "num_envs"),
    [
        (EnvCost(50 << 20, 20_000, 0.3, 2e-5), 4),  # Slow to start.
        (EnvCost(50 << 20, 20_000, 5e-4, 0.01), 6),  # Slow to step.
        (EnvCost(50 << 20, 200 << 20, 5e-4, 2e-5), 4),  # Large.
        (EnvCost(50 << 20, 20_000, 60, 1), 2),
    ],
)
def test_costly_envs_get_a_smaller_default(cost, num_envs):
    made = plan(cost)
    assert (made.num_envs, made.skipped) == (num_envs, {})


def test_contenders_that_would_swamp_the_machine_are_skipped():
    assert set(plan(num_envs=256).skipped) == {"sb3_subproc"}
    assert set(plan(num_envs=256, memory=2 * GIB).skipped) == {*SB3, "async"}
    assert set(plan(num_envs=4096, memory=999 * GIB).skipped) == {"sb3_subproc", "async"}


def test_what_cannot_work_is_refused():
    with pytest.raises(ShmvecError, match=r"GiB.*smaller --num-envs"):
        plan(num_envs=10**9)
