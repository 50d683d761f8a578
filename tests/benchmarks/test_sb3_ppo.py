from benchmarks import sb3_ppo


def test_the_exit_status_follows_the_verdicts(capsys):
    status = sb3_ppo.main(["--envs", "2", "--horizon", "8", "--rounds", "1"])
    out = capsys.readouterr().out
    rows = [line.split("|")[1:3] for line in out.splitlines()[-3:]]
    assert [name.strip() for name, _ in rows] == list(sb3_ppo.VEC_ENVS)
    assert all(float(rate.split()[0].replace(",", "")) > 0 for _, rate in rows)
    assert status == ("MISSED" in out)
