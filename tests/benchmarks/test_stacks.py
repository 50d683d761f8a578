from benchmarks import stacks
from benchmarks.workloads import STACKS
from shmvec.bench.measure import Results, Slice


def test_a_stack_is_measured_and_a_miss_fails_the_command(capsys):
    status = stacks.main(["--only", "pendulum-stack", "--rounds", "1", "--slice", "0.01"])
    printed = capsys.readouterr().out
    assert "pendulum-stack | lockstep ceiling" in printed and "cheetah" not in printed
    assert status == int("MISSED" in printed)


def test_every_baseline_that_ran_is_judged():
    rates = {"default": 110, "plain": 90, stacks.CEILING: 100}
    slices = {name: [Slice(rate, 1)] for name, rate in rates.items()}
    assert stacks.judge("cheetah", Results(slices))[1]
    assert not stacks.judge("cheetah", Results(slices | {stacks.ENVPOOL: [Slice(120, 1)]}))[1]
    assert stacks.TARGETS.keys() == STACKS.keys()
