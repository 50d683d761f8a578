import json
import subprocess
import sys

from benchmarks.install_peers import ROOT


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=100)


def test_every_script_is_listed_without_being_imported():
    listing = python("-S", "-m", "benchmarks")  # Without site-packages, importing numpy would fail.
    assert listing.returncode == 0, listing.stderr
    listed = dict(line.split(maxsplit=1) for line in listing.stdout.split("\n\n")[-1].splitlines())
    scripts = {path.stem for path in ROOT.glob("benchmarks/[!_]*.py") if '"__main__"' in path.read_text()}
    assert listed.keys() == scripts - {"probe"} | {"chaos"}
    assert listed["first_ready"] == "First-ready stepping against its targets"


def test_a_benchmark_gets_its_arguments_and_sets_the_exit_status():
    brief = "--runs", "1", "--rounds", "1", "--slice", "0.01"
    run = python("-m", "benchmarks", "targets", "null", "--against", "sync", "--json", *brief)
    (row,) = json.loads(run.stdout)["workloads"]["null"]["ratios"].values()
    assert run.returncode == int(not row["targets"]["goal"]["met"])
    refused = python("-m", "benchmarks", "chaos", "--no-such-flag")
    assert refused.returncode == 2 and "--seed" in refused.stderr


def test_an_unknown_name_is_refused_with_the_choices():
    refused = python("-m", "benchmarks", "tables")
    assert refused.returncode == 2 and "'tables'" in refused.stderr and "stacks" in refused.stderr
