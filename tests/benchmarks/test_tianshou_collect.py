from benchmarks import tianshou_collect


def test_the_exit_status_follows_the_verdicts(capsys):
    status = tianshou_collect.main(["--envs", "2", "--horizon", "4", "--rounds", "1"])
    out = capsys.readouterr().out
    rows = [line.split("|")[1:3] for line in out.splitlines()[-3:]]
    assert [name.strip() for name, _ in rows] == list(tianshou_collect.VEC_ENVS)
    assert all(float(rate.split()[0].replace(",", "")) > 0 for _, rate in rows)
    assert status == ("MISSED" in out)
