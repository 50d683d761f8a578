import json
import math
import random

import pytest

from shmvec.bench.search import Grid, Setting, halvings, search
from shmvec.bench.sizing import EnvCost
from shmvec.bench.trials import Trials
from shmvec.cli import tune
from shmvec.cli.loading import load
from shmvec.cli.main import main
from shmvec.cli.report import Report
from shmvec.cli.snippet import code
from tests.cli.bench_envs import Sleeper

ENVS = "tests.cli.bench_envs"
GRID = Grid(halvings(64, 2), cores=2)


def cheap(s):
    """One worker is worse than both none and two, and none is best."""
    return s.num_envs / (s.num_envs + {0: 5, 1: 60, 2: 30}.get(s.num_workers, 99) * s.num_envs / s.batch_size)


def sleeping(s):
    return max(s.num_workers, 1) * (1 if s.lockstep else 0.9)


def straggling(s):
    """More workers pay only with smaller batches."""
    if s.lockstep:
        return {0: 0.5, 1: 0.5, 2: 1.0}.get(s.num_workers, 0.9)
    return (3 - 0.4 * abs(math.log2(s.num_workers / 16))) * (s.num_envs / 64) ** 0.3


def flat(s):
    return min(s.num_workers, 2) or 0.9


class Model:
    """A track on which speeds are known, drift from round to round, and each turn costs one second."""

    def __init__(self, speed, budget=math.inf, noise=0.0, seed=0):
        self.speed, self.budget, self.noise, self.random, self.raced = (
            speed,
            budget,
            noise,
            random.Random(seed),
            set(),
        )

    def race(self, settings, rounds):
        self.budget -= rounds * len(settings)
        self.raced.update(settings)
        drifts = [self.random.uniform(0.5, 1.5) for _ in range(rounds)]
        return {s: [self.speed(s) * d * self.random.gauss(1, self.noise) for d in drifts] for s in settings}

    def spare_seconds(self, *races):
        return self.budget - sum(rounds * len(settings) for settings, rounds in races)

    def allows(self, setting):
        return True


@pytest.mark.parametrize("speed", [cheap, sleeping, straggling, flat])
def test_the_search_comes_close_to_a_sweep_despite_noise(speed):
    for seed in range(10):
        track = Model(speed, budget=250, noise=0.03, seed=seed)
        verdict = search(GRID, Setting(64, 2, 64), track)
        assert speed(verdict.best) >= 0.9 * max(map(speed, GRID.settings))
        assert verdict.best_lockstep.lockstep
        assert track.budget >= 0 and len(track.raced) < len(GRID.settings) / 2


@pytest.mark.parametrize(
    ("speed", "best", "lockstep"),
    [
        (cheap, (64, 0, 64), (64, 0, 64)),
        (sleeping, (64, 64, 64), (64, 64, 64)),
        (straggling, (64, 16, 32), (2, 2, 2)),
        (flat, (2, 2, 2), (2, 2, 2)),
    ],
)
def test_of_equals_the_simplest_is_chosen(speed, best, lockstep):
    verdict = search(GRID, Setting(64, 2, 64), Model(speed))
    assert verdict.best == Setting(*best)
    assert speed(verdict.best_lockstep) == speed(Setting(*lockstep))


def test_without_time_the_guess_is_still_measured():
    verdict = search(GRID, Setting(64, 2, 64), Model(flat, budget=0))
    assert list(verdict.speeds) == list(verdict.final) == [verdict.best] == [Setting(64, 2, 64)]


@pytest.mark.parametrize("cores", [1, 2, 6, 64])
@pytest.mark.parametrize("most", [1, 7, 64, 1000])
def test_every_setting_is_valid_and_can_be_reached(cores, most):
    grid = Grid(halvings(most, cores), cores)
    assert all(
        0 <= s.num_workers <= s.num_envs <= most and 1 <= s.batch_size <= s.num_envs for s in grid.settings
    )
    assert {0, min(cores, most), most} <= {s.num_workers for s in grid.settings}
    reached = [Setting(most, min(cores, most), most)]
    for setting in reached:
        reached += set(grid.neighbours(setting)) - set(reached)
    assert set(reached) == set(grid.settings)
    assert all(s.lockstep for s in Grid([most], cores, first_ready=False).settings)


@pytest.mark.usefixtures("forked_hosts")
def test_real_pools_count_their_steps_and_pay_for_the_policy():
    """Bounds that no machine can pass: sleeping takes as long as it takes, and so does the policy."""
    cost = EnvCost(0, 0, 0.0, 0.02)
    limits = {"cores": 2, "memory": 1 << 30, "deadline": math.inf, "slice_seconds": 0.01}
    with Trials([lambda: Sleeper(0.02)], cost, policy_seconds=0.02, **limits) as trials:
        rates = trials.race([Setting(2, 0, 2), Setting(2, 2, 1)], rounds=1)
    assert 0 < rates[Setting(2, 0, 2)][0] <= 2 / 0.06
    assert 0 < rates[Setting(2, 2, 1)][0] <= 1 / 0.02


def test_a_collectors_grid_has_each_schedule_within_reach():
    grid = Grid([8], 2, groups=True, in_workers=True)
    reached = [Setting(8, 2, 8)]
    for setting in reached:
        reached += set(grid.neighbours(setting)) - set(reached)
    assert set(reached) == set(grid.settings)
    assert {Setting(8, 2, 4), Setting(8, 2, 4, groups=2), Setting(8, 2, 8, in_workers=True)} <= set(reached)


SCHEDULES = Setting(2, 0, 2), Setting(2, 2, 1), Setting(2, 2, 1, groups=2), Setting(2, 2, 2, in_workers=True)


@pytest.mark.usefixtures("forked_hosts")
def test_real_collectors_count_their_steps_and_pay_for_the_policy():
    limits = {"cores": 2, "memory": 1 << 30, "deadline": math.inf, "slice_seconds": 0.01}
    with Trials([Sleeper], EnvCost(0, 0, 0.0, 1e-6), policy_seconds=0.005, **limits) as trials:
        trials.horizon = 3
        rates = trials.race(SCHEDULES, rounds=1)
    assert trials.failures == {}
    for setting, envs_for_each_policy_time in zip(SCHEDULES, (2, 1, 1, 2), strict=True):
        assert 0 < rates[setting][0] <= envs_for_each_policy_time / 0.005


@pytest.mark.parametrize("setting", SCHEDULES)
def test_code_for_a_collector_has_its_schedule(setting):
    text = code(load("CartPole-v1"), setting._replace(num_workers=0), horizon=5)
    exec(text, scope := {})
    sizes = set()
    with scope["collector"] as collector:
        rollout = collector.collect(lambda obs: sizes.add(len(obs)) or [0] * len(obs))
        assert (rollout.actions.shape, collector.groups, sizes) == (
            (5, 2),
            setting.groups,
            {setting.batch_size},
        )
    assert ("in_workers=True" in text) == setting.in_workers


def test_the_command_prints_code_that_runs(capfd, monkeypatch):
    assert main(["tune", f"{ENVS}:noisy", "--num-envs", "2", "--lockstep", "--seconds", "3", "--json"]) == 0
    data = json.loads(capfd.readouterr().out)
    assert (data["format"], data["version"], data["failed"]) == ("shmvec-tune", 1, [])
    assert all(
        row["num_envs"] == row["batch_size"] == 2 and row["steps_per_second"] > 0 for row in data["tried"]
    )
    exec(data["best"]["code"], scope := {})
    with scope["envs"] as envs:
        assert (envs.num_envs, len(envs.worker_pids)) == (2, data["best"]["num_workers"])

    many = Setting(256, 128, 64)
    best = many._asdict() | {"steps_per_second": 1e9, "code": code(load("CartPole-v1"), many)}
    data["machine_is_busy"], busy = False, {"machine_is_busy": True, "other_load_during": 999}
    for changes, expected in [
        ({"best": best} | busy, ["The machine is busy"]),
        ({"best": best}, ["More workers than the", best["code"], "As a Gymnasium vector env, at 0%"]),
        ({"best": data["best"] | {"num_workers": 0}}, ["Staying in-process wins"]),
    ]:
        monkeypatch.setattr(
            tune, "run", lambda args, shown=data | changes: Report(shown, tune.describe(shown))
        )
        monkeypatch.setenv("COLUMNS", "80")
        assert main(["tune", "any"]) == 0
        text = capfd.readouterr().out
        assert [part for part in expected if part not in text] == []
        assert "machine is busy" not in text or "More workers" not in text


@pytest.mark.parametrize(
    "env", ["CartPole-v1", "gymnasium.envs:CartPole-v1", "MiniGrid-Empty-5x5-v0", "PongNoFrameskip-v4"]
)
def test_code_for_ids_runs(env):
    exec(code(load(env), Setting(2, 0, 1)), scope := {})
    with scope["pool"] as pool:
        assert (pool.num_envs, pool.batch_size) == (2, 1)
        assert env.rpartition(":")[2] in pool.get_attr("spec")[0].id


def test_code_for_a_batched_env_runs():
    exec(code(load("tests.server.batched_env:FNS"), Setting(4, 0, 4)), scope := {})
    with scope["envs"] as envs:
        assert envs.reset(seed=0)[0].shape == (4, 4)


@pytest.mark.parametrize(
    ("words", "status", "expected"),
    [
        (["Cartpole-v1"], 1, "Did you mean"),
        (["CartPole-v1", "--max-envs", "1000000000"], 1, "name fewer with --max-envs"),
        (["CartPole-v1", "--num-envs", "4", "--max-envs", "8"], 2, "not allowed with"),
        (["CartPole-v1", "--policy-latency", "2ms"], 2, "expected a number of seconds"),
        (["CartPole-v1", "--in-workers"], 2, "give its --horizon too"),
        (["CartPole-v1", "--horizon", "1000000000"], 2, "a rollout has at most"),
        (["tests.vector.embodied_envs:Corridor", "--horizon", "8"], 1, "takes no embodied envs"),
    ],
)
@pytest.mark.usefixtures("forked_hosts")
def test_bad_input(capfd, words, status, expected):
    assert main(["tune", *words, "--json"]) == status
    assert expected in json.loads(capfd.readouterr().out)["error"]
