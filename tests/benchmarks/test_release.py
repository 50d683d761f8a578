from benchmarks import release


def test_a_commit_is_compared_with_this_checkout_and_a_miss_fails_the_command(capsys):
    quick = ["--against", "HEAD", "--runs", "1", "--rounds", "1", "--slice", "0.01"]
    status = release.main(["--checks", "null", "restart", *quick])
    printed = capsys.readouterr().out
    assert "steps/s, null" in printed and "seconds from a kill" in printed
    assert status == int("MISSED" in printed)


def test_growth_is_judged_on_this_checkout():
    assert release.growth("start", "s", [[1, 10], [1, 3]], 3)[2:] == (
        "3.00 / 1.00 s = 3.00",
        "3 or less",
        True,
    )
    assert not release.growth("start", "s", [[1, 2], [1, 4]], 3)[4]
