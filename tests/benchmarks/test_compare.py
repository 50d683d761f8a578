import json
import socket

import pytest

from benchmarks import compare, compare_view, entrants, result_file
from benchmarks.cases import all_cases
from benchmarks.install_peers import ROOT
from benchmarks.workloads import STACKS
from shmvec.errors import ShmvecError

QUICK = ["--rounds", "1", "--slice", "0.01"]


def test_pieces_merge_and_a_missing_peer_is_shown(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(entrants.LIBRARIES, "tianshou", ("no-such-package", None))
    compare.main(["count-4", "--out", str(tmp_path), "--peers", "gymnasium", "tianshou", *QUICK])
    first = result_file.load(tmp_path / "results.json")["cases"]["count-4"]
    compare.main(["count-4", "null", "--resume", "--out", str(tmp_path), "--peers", "shmvec", *QUICK])

    text = (tmp_path / "results.json").read_text()
    cases = json.loads(text)["cases"]
    assert list(cases) == ["null", "count-4"] and cases["count-4"] == first
    assert first["absent"] == {"Tianshou": "missing"}
    tuned = first["contenders"]["Gymnasium AsyncVectorEnv"]
    assert len(tuned["tried"]) == 2 and tuned["setting"] == max(tuned["tried"], key=tuned["tried"].get)
    assert cases["null"]["contenders"]["shmvec Pool, first-ready"]["first_ready"]
    assert str(ROOT) not in text and f'"{socket.gethostname()}"' not in text
    assert ["Tianshou", "missing"] in [
        line.replace("|", "").split() for line in capsys.readouterr().out.split("\n")
    ]
    assert sorted(path.name for path in tmp_path.glob("*.png")) == ["count.png", "workloads.png"]


def test_a_stack_is_drawn_with_what_its_cpp_env_does_differently(tmp_path, capsys):
    compare.main(["pendulum-stack", "--out", str(tmp_path), "--peers", "envpool", "tianshou", *QUICK])
    cases = result_file.load(tmp_path / "results.json")["cases"]
    rows = cases["pendulum-stack"]["contenders"]
    assert cases["pendulum-stack"]["absent"] == {} and "Tianshou" not in rows
    assert {name for name in rows if "differs" in rows[name]} == {name for name in rows if "EnvPool" in name}
    assert "pendulum-stack: a C++ env runs the env alone" in capsys.readouterr().out
    assert sorted(path.name for path in tmp_path.glob("*.png")) == ["headline.png", "stacks.png"]

    cases["pong84"] = {"num_envs": 2, "contenders": {}, "absent": {"EnvPool (C++ env)": "failed: no ROM"}}
    cases["pong84"]["contenders"][compare.REFERENCE] = rows[compare.REFERENCE]
    pendulum, pong = compare_view._headline(cases).axes
    assert pendulum.get_yticklabels()[-1].get_text() == "EnvPool (C++ env)"
    assert pendulum.get_xlabel().startswith("C++: the env alone")
    assert [label.get_text().strip() for label in pong.texts].count("failed") == 1


def test_every_stack_meets_every_main_peer():
    stacks = {name: case for name, case in all_cases(2).items() if "stacks" in case.selectors}
    assert list(stacks) == list(compare_view.STACK_TITLES) and len(stacks) == 5
    for name, case in stacks.items():
        assert case.workload == STACKS[name]
        libraries = {entrant.library for entrant in entrants.entrants(case, 2)}
        assert libraries >= {"shmvec", "gymnasium", "stable_baselines3", "pufferlib", "envpool"}


def test_results_from_elsewhere_are_not_mixed_in(tmp_path):
    path = tmp_path / "results.json"
    result_file.save(path, result_file.open_for(path, {"cores": 2}, {"a": "1"}))
    assert result_file.open_for(path, {"cores": 2}, {"a": "1", "b": "1"})["versions"] == {"a": "1", "b": "1"}
    with pytest.raises(ShmvecError, match="measured with cores 2, not 64"):
        result_file.open_for(path, {"cores": 64}, {"a": "1"})
    with pytest.raises(ShmvecError, match="measured with a 1, not 2"):
        result_file.open_for(path, {"cores": 2}, {"a": "2"})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{", "is not JSON"),
        ("[]", "is not a comparison"),
        ('{"format": "shmvec-comparison", "version": 2}', "format version 2, and this code reads 1"),
        ('{"format": "shmvec-comparison", "version": 1}', "is damaged"),
    ],
)
def test_a_bad_result_file_is_refused_and_kept(tmp_path, text, expected):
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(SystemExit, match=expected):
        compare.main(["--out", str(tmp_path)])
    assert (tmp_path / "results.json").read_text() == text


def test_failures_are_stored_without_paths():
    assert result_file.scrub("ALE/Pong-v5: no '/home/me/x/lib.so'") == "ALE/Pong-v5: no 'lib.so'"


def test_peers_are_skipped_only_as_far_as_memory_requires():
    case = all_cases(2)["cartpole"]
    field = {entrant.name: entrant for entrant in entrants.entrants(case, 2)}
    assert compare.absentees(field, case, set(), 8 << 30) == {}
    assert list(compare.absentees(field, case, set(), 5 << 30)) == ["Tianshou"]


def test_the_headline_shows_only_lockstep_on_the_same_env():
    def row(speed, **traits):
        figures = {"steps_per_second": dict.fromkeys(("median", "low", "high"), speed), "setting": ""}
        return figures | {"first_ready": False, "native": False} | traits

    rows = {"slow": row(1), "fast": row(2), "eager": row(3, first_ready=True), "C++": row(4, native=True)}
    (axes,) = compare_view._headline({"pong": {"num_envs": 2, "contenders": rows}}).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["fast", "slow"]


def test_losses_compare_like_with_like():
    def row(speed, first_ready=False):
        return {"shmvec_ratio": {"median": 1 / speed}, "setting": "", "first_ready": first_ready}

    rows = {"shmvec": row(1), "shmvec Pool": row(4, True), "a": row(2), "b": row(2, True), "c": row(8, True)}
    rows["free ceiling"] = {"shmvec_ratio": {"median": 0.1}}
    assert compare_view.losses({"contenders": rows}) == [("a", "shmvec", 2), ("c", "shmvec Pool", 2)]


@pytest.mark.parametrize("cores", [1, 2, 6, 64])
def test_settings_follow_the_machine(cores):
    for case in all_cases(cores).values():
        count = case.workload.num_envs
        assert case.group == "count" or count >= 4 * cores
        field = list(entrants.entrants(case, cores))
        assert len({entrant.name for entrant in field}) == len(field)
        for setting in (s for entrant in field if entrant.library == "pufferlib" for s in entrant.settings):
            per_worker, rest = divmod(count, setting["num_workers"])
            assert rest == setting["batch_size"] % per_worker == count % setting["batch_size"] == 0
