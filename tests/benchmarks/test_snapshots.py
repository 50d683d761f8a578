from benchmarks import snapshots


def test_the_exit_status_follows_the_verdicts(capsys):
    status = snapshots.main(["--envs", "2", "--rounds", "1"])
    out = capsys.readouterr().out
    growth = float(out.splitlines()[-1].split("|")[2].split()[0])  # Of the size, with ten times the envs.
    assert 7 < growth < 11  # The workers' generators do not grow, and weigh much beside two envs.
    assert status == ("MISSED" in out)
