from benchmarks import batched


def test_the_exit_status_follows_the_verdict(capsys):
    status = batched.main(["--cases", "ale-pong", "--envs", "2", "--rounds", "1", "--seconds", "0.02"])
    out = capsys.readouterr().out
    name, count, rate = (cell.strip() for cell in out.splitlines()[-1].split("|")[1:4])
    assert (name, count) == ("ale-pong", "2") and float(rate.split()[0].replace(",", "")) > 0
    assert status == ("MISSED" in out)
