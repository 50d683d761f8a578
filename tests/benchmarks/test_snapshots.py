from benchmarks import snapshots


def test_the_exit_status_follows_the_verdicts(capsys):
    status = snapshots.main(["--envs", "2", "--rounds", "1"])
    out = capsys.readouterr().out
    assert 9 < float(out.splitlines()[-1].split("|")[2].split()[0]) < 11  # The size, with ten times the envs.
    assert status == ("MISSED" in out)
