from benchmarks import episodes


def test_each_case_is_judged_and_a_miss_fails_the_command(monkeypatch, capsys):
    for name, target in ("pool", 0), ("evaluator", 1e9):
        monkeypatch.setitem(episodes.CASES, name, episodes.CASES[name]._replace(target=target))
    assert episodes.main(["--cases", "pool", "evaluator", "--rounds", "1", "--slice", "0.01"]) == 1
    pool, evaluator = capsys.readouterr().out.splitlines()[-2:]
    assert "0 met" in pool and "1e+09 MISSED" in evaluator
