"""`batched` against the native vector envs themselves."""

import functools
import os
import signal

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers.vector import RecordEpisodeStatistics

import shmvec
from shmvec import Pool, ShmvecError, ShmVectorEnv, UsageError, batched
from shmvec.server.folder import VARIABLE
from tests.envs.batched_envs import Ticks, atari, cartpole, pool, sync
from tests.server.support import serving
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*(precision lowered|seeds are fixed|single envs are needed)")

N = 4
HERE = {"num_workers": 0}
FORKED = {"start_method": "fork"}  # Importing EnvPool takes seconds.


def assert_infos(got, want):
    """Ours have a mask for every key."""
    assert {key for key in got if key[0] != "_"} == {key for key in want if key[0] != "_"}
    for key in want.keys() - {"t"}:  # An episode's duration.
        (assert_infos if isinstance(want[key], dict) else assert_same)(got[key], want[key])


def assert_step(got, want):
    assert_same(tuple(got[:4]), (want[0], want[1].astype(np.float64), *want[2:4]))
    assert_infos(got[4], want[4])


def assert_runs_alike(envs, own, steps=40):
    (obs, infos), (own_obs, own_infos) = envs.reset(seed=5), own.reset(seed=5)
    assert_same(obs, own_obs)
    assert_infos(infos, own_infos)
    ends = 0
    envs.action_space.seed(0)
    for actions in [envs.action_space.sample() for _ in range(steps)]:
        assert_step(envs.step(actions), want := own.step(actions))
        ends += (want[2] | want[3]).sum()
    assert ends >= N


def episodes(envs, steps=45):
    """What each env went through, whatever the autoreset mode. An action depends on its episode's step."""
    same_step = envs.autoreset_mode == "SameStep"
    seen = [[row.tobytes()] for row in envs.reset(seed=5).obs]
    ages = np.zeros(N, int)
    for _ in range(steps):
        obs, rewards, terminated, truncated, infos, _ = envs.step(ages // 2 % 2)
        for env, ended in enumerate(terminated | truncated):
            if ages[env] >= 0:
                seen[env] += rewards[env], terminated[env], truncated[env]
            if ended and same_step:
                seen[env].append(infos["final_obs"][env].tobytes())
            seen[env].append(obs[env].tobytes())
            ages[env] = -(envs.autoreset_mode == "NextStep") if ended else ages[env] + 1
        if envs.autoreset_mode == "Disabled" and len(ended := np.flatnonzero(terminated | truncated)):
            for env, row in zip(ended, envs.reset(env_ids=ended).obs, strict=True):
                seen[env].append(row.tobytes())
    return [each[:150] for each in seen]


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (cartpole, {}),
        (sync, {"num_workers": 2}),
        (lambda n: RecordEpisodeStatistics(sync(n)), HERE),
        (atari, {"num_workers": 2}),
        (pool, {"num_workers": 3} | FORKED),
        (lambda n: pool(n, "CheetahRun-v1"), HERE),
    ],
)
def test_results_are_the_envs_own(make, options):
    own = make(N)
    with ShmVectorEnv(batched(make, N), **options) as envs:
        assert len(envs.worker_pids) == options.get("num_workers", 1)
        assert envs.single_observation_space == own.single_observation_space
        assert_runs_alike(envs, own)


@pytest.mark.parametrize("mode", ["SameStep", "Disabled"])
@pytest.mark.parametrize("make", [atari, pool, lambda n: gym.vector.VectorWrapper(sync(n))])
def test_another_autoreset_mode_gives_the_same_episodes(make, mode):
    with Pool(batched(make, N), autoreset_mode="NextStep", **HERE) as envs:
        want = episodes(envs, 60)
    if make not in (atari, pool) and mode == "SameStep":
        with pytest.raises(UsageError, match="with its wrappers, has the autoreset mode NextStep"):
            Pool(batched(make, N), **HERE)
        make = lambda n: gym.vector.VectorWrapper(sync(n, autoreset_mode=mode))  # noqa: E731
    with Pool(batched(make, N), autoreset_mode=mode, **HERE) as envs:
        assert episodes(envs, 60) == want


def test_same_step_for_cartpole_has_the_episodes_of_its_own_reset():
    """With episodes of one length, the shared generator is drawn from in the same order."""

    def make(n):
        return gym.make_vec("CartPole-v1", n, max_episode_steps=5)

    with Pool(batched(make, N), **HERE) as ours, Pool(batched(make, N), autoreset_mode="NextStep") as own:
        assert episodes(ours, 60) == episodes(own, 60)


def test_a_lost_life_does_not_begin_a_new_game():
    with Pool(
        batched(lambda n: pool(n, "Breakout-v5", episodic_life=True, max_episode_steps=99), 1), **HERE
    ) as envs:
        envs.reset()
        while not (batch := envs.step([1])).terminated[0]:
            pass
        assert batch.infos["lives"][0] == batch.infos["final_info"]["lives"][0] == 4
    make = functools.partial(atari, life_loss_info=True, max_num_frames_per_episode=999)
    with Pool(batched(make, 1), **HERE) as envs, pytest.raises(ShmvecError, match="with lives left"):
        envs.reset()
        for _ in range(200):
            envs.step([1])


def test_ataris_own_same_step_mode():
    make = functools.partial(atari, autoreset_mode="SameStep")
    own, ends = make(2), 0
    with ShmVectorEnv(batched(make, 2), autoreset_mode="SameStep", **HERE) as envs:
        assert_same(envs.reset(seed=[1, 2])[0], own.reset(seed=1)[0])
        for actions in np.random.default_rng(0).integers(4, size=(20, 2)):
            got, want = envs.step(actions), own.step(actions)
            assert_same(got[0], want[0])
            for env in np.flatnonzero(want[3]):
                assert_same(got[4]["final_obs"][env], want[4]["final_obs"][env])
                ends += 1
        mask = np.array([False, True])
        got = envs.reset(seed=7, options={"reset_mask": mask})
        assert_same(got[0], own.reset(seed=8, options={"reset_mask": mask})[0])
        assert ends == 2 and got[1]["_lives"].tolist() == [False, True]
    with pytest.raises(UsageError, match='pass autoreset_mode="SameStep"'):
        ShmVectorEnv(batched(make, 1), **HERE)


def test_reused_arrays_masks_and_values_of_no_fixed_size():
    with Pool(batched(Ticks, 3), num_workers=2) as envs:
        envs.reset()
        first, second = envs.step([5, 6, 7]), envs.step([1, 2, 3])
    assert first.obs["state"].tolist() == [[0, 1, 1], [1, 1, 1], [2, 1, 1]]
    assert "ending" not in first.infos and first.infos["version"].tolist() == ["v1"] * 3
    assert (second.obs["state"][0].tolist(), second.obs["word"]) == ([0, 2, 0], ("", "aa", "aa"))
    assert_same(second.infos["final_obs"][0], {"state": np.array([0, 1, 2], np.float32), "word": "aa"})
    assert second.infos["step"].tolist() == [0, 2, 2] and second.infos["even"].dtype == bool
    final = second.infos["final_info"]
    assert (final["step"][0], final["ending"]["action"][0], final["_ending"].tolist()) == (2, 1, [1, 0, 0])


def test_a_masked_reset_repeats_the_other_envs():
    own = pool(N)
    with ShmVectorEnv(batched(pool, N), **HERE) as envs:
        envs.reset(), own.reset()
        (obs, *_), want = envs.step(np.ones(N, int)), own.step(np.ones(N, int))[0]
        obs[:] = 0  # It is ours to change.
        for env in 1, 2:
            want[env] = own.reset(np.array([env]))[0]
            assert_same(envs.reset(options={"reset_mask": np.arange(N) == env})[0], want)


def test_an_envpool_steps_subsets_and_first_ready_batches():
    own = pool(N)
    with Pool(batched(pool, N), batch_size=2, autoreset_mode="NextStep", num_workers=2, **FORKED) as envs:
        envs.reset(), own.reset()
        assert_step(envs.step([1, 0], [3, 0]), own.step(np.array([1, 0]), np.array([3, 0])))
        envs.send(np.ones(N, int))
        for _ in range(30):
            batch = envs.recv()
            assert_step(batch, own.step(np.ones(2, int), batch.env_ids))
            envs.send([1, 1], batch.env_ids)


def test_the_seeds_of_an_envpools_shards():
    with Pool(batched(lambda n: pool(n, seed=3 + shmvec.env_index()), N), num_workers=2, **FORKED) as envs:
        assert_same(envs.reset().obs, pool(N).reset()[0])
    with pytest.raises(ValueError, match=r"seed=s \+ shmvec.env_index\(\)"):
        Pool(batched(pool, 2) + batched(pool, 2), **HERE)
    with Pool(batched(pool, N)[:2], **HERE) as envs, pytest.warns(UserWarning, match="seed is ignored"):
        assert_same(envs.reset(seed=9).obs, pool(2).reset()[0])


def test_sharding_envs_that_share_a_generator_warns(capfd):
    with Pool(batched(cartpole, N), num_workers=2) as envs:
        obs = envs.reset(seed=5).obs
    assert_same(obs, np.concatenate([cartpole(2).reset(seed=seed)[0] for seed in (5, 7)]))
    assert "depend on num_workers" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda envs: envs.step([0], [1]), "steps all its envs together"),
        (lambda envs: envs.reset(env_ids=[1]), "not known to reset only some"),
        (lambda envs: envs.reset(seed=[1, 5, 2, 0]), "takes one seed"),
        (lambda envs: envs.reset(options=[{"low": -x} for x in range(N)]), "same reset options"),
        (lambda envs: envs.reset(options={"low": 0}, keep_options=True), "leave keep_options out"),
        (
            lambda envs: [envs.step([1] * N) for _ in range(20)],
            "has ended, and the autoreset mode is Disabled",
        ),
        (lambda envs: envs.set_attr("gravity", 1.0), "set it in make"),
        (lambda envs: envs.get_attr("state"), "share 'state'"),
        (lambda envs: envs.call("close"), "share 'close'"),
    ],
)
def test_what_cannot_be_exact_is_refused(call, reason):
    with Pool(batched(cartpole, N), autoreset_mode="Disabled", **HERE) as envs:
        assert (envs.reset(options={"low": 0.01, "high": 0.02}).obs > 0).all()
        assert envs.get_attr("gravity") == [9.8] * N
        with pytest.raises(ShmvecError, match=reason):
            call(envs)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda n: gym.make("CartPole-v1"), "must return a gymnasium.vector.VectorEnv"),
        (lambda n: cartpole(3), r"make\(4\) returned 3 envs"),
        (lambda n: pool(n, batch_size=2), "without batch_size"),
        (lambda n: Ticks(n, "SameStep"), 'no "final_obs"'),
    ],
)
def test_a_wrong_native_env_is_named(make, reason):
    with pytest.raises(ValueError, match=reason), Pool(batched(make, N), **HERE) as envs:
        envs.reset()
        for _ in range(2):
            envs.step([0] * N)


def test_bad_arguments_and_a_step_before_any_reset():
    with Pool(batched(Ticks, 2), **HERE) as envs, pytest.raises(gym.error.ResetNeeded):
        envs.step([0, 0])
    with pytest.raises(TypeError, match="make must be a function"):
        batched(cartpole(2), 2)
    with pytest.raises(ValueError, match="at least 1"):
        batched(cartpole, 0)


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
@pytest.mark.parametrize("make", [cartpole, pool])
def test_a_restart_is_reported_and_begins_new_episodes(make, mode):
    with Pool(batched(make, N), autoreset_mode=mode, max_restarts=1, **FORKED) as envs:
        first = envs.reset(seed=0).obs
        os.kill(envs.worker_pids[0], signal.SIGKILL)
        report = envs.step([0] * N)
        assert report.truncated.all() and report.infos["restarted"].all() and not report.rewards.any()
        assert not np.isin(report.obs, first).any()
        if mode == "SameStep":
            assert_same(np.stack(report.infos["final_obs"]), report.obs)
        rewards = [envs.step([0] * N).rewards.tolist() for _ in range(2)]
        assert rewards == [[float(mode == "SameStep")] * N, [1.0] * N]


def test_the_envs_of_a_sync_vector_env_are_ordinary_ones():
    with Pool(batched(sync, N), restart="env", max_restarts=1, num_workers=1) as envs:
        envs.reset()
        envs.set_attr("gravity", 1.0, [2])
        assert envs.step([0, 7], [0, 2]).infos["_restarted"].tolist() == [False, True]
        assert envs.get_attr("gravity") == [9.8, 9.8, 1.0, 9.8]


@pytest.mark.parametrize("make", [pool, functools.partial(atari, stack_num=1, img_height=8, img_width=8)])
def test_every_class_gives_the_same_steps(make):
    """PlainVecEnv and Driver need single envs."""
    fns, count, horizon = batched(make, 2), 2, 18
    ones = np.ones(count, int)
    with shmvec.RolloutCollector(fns, horizon, seed=5, **HERE) as collector:
        rollout = collector.collect(lambda obs: ones)
    ends = rollout.terminated | rollout.truncated
    assert ends.any()
    with shmvec.ShmVecEnv(fns, **HERE) as envs:
        envs.seed(5)
        assert_same(envs.reset(), rollout.obs[0])
        for t in range(horizon - 1):
            obs, _, dones, infos = envs.step(ones)
            assert_same((obs, dones), (rollout.obs[t + 1], ends[t]))
            assert [info["env_id"] for info in infos] == [0, 1]
    with pytest.warns(UserWarning, match="single envs are needed"):
        plain = shmvec.PlainVecEnv(fns, **HERE)
    with plain:
        seen = [plain.reset(5), *(plain.step(ones)[0] for _ in range(horizon - 1))]
        assert (np.array(seen) == rollout.obs[:horizon].reshape(horizon, count, -1)).all()
    with shmvec.Driver(fns, parallel=False) as driver:
        firsts = []
        driver.on_step(lambda transition, env: firsts.append(transition["is_first"]))
        driver(lambda carry, obs: (carry, {"action": ones}, {}), episodes=3)
        assert sum(firsts) >= 3


def test_rendering():
    def make(n):
        return gym.make_vec("CartPole-v1", n, render_mode="rgb_array")

    own = make(2)
    with ShmVectorEnv(batched(make, 2), **HERE) as envs:
        envs.reset(seed=0), own.reset(seed=0)
        assert_same(list(envs.render()), own.render())


def test_a_server_hosts_it(tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(tmp_path / "sockets"))
    with serving(tmp_path, "native", env="tests.envs.batched_envs:served"):
        with shmvec.connect("native", wait=60) as envs:
            assert_runs_alike(envs, cartpole(N))
        with shmvec.connect("native", Pool, wait=60) as envs, Pool(batched(cartpole, N), **HERE) as local:
            assert episodes(envs) == episodes(local)


def test_make_vec_honours_the_vectorization_mode():
    for mode in "vector_entry_point", gym.VectorizeMode.SYNC, "async":
        own = gym.make_vec("CartPole-v1", N, "sync" if mode == "async" else mode, max_episode_steps=9)
        with shmvec.make_vec("CartPole-v1", N, mode, vector_kwargs=HERE, max_episode_steps=9) as envs:
            assert_runs_alike(envs, own)
        with shmvec.make_vec(envs.spec) as again:
            assert_runs_alike(again, own)
    with pytest.warns(UserWarning, match="whose results differ"):
        envs = shmvec.make_vec("CartPole-v1", N, vector_kwargs=HERE, max_episode_steps=9)
    with envs:
        assert_runs_alike(envs, own)


def test_make_vec_refuses_what_gymnasium_does():
    with pytest.raises(ValueError, match="vectorization_mode must be"):
        shmvec.make_vec("CartPole-v1", vectorization_mode="fast")
    with pytest.raises(gym.error.Error, match="no vector entry point"):
        shmvec.make_vec("Pendulum-v1", vectorization_mode="vector_entry_point")
    with pytest.raises(gym.error.Error, match="wrappers go around single envs"):
        shmvec.make_vec("CartPole-v1", 2, "vector_entry_point", wrappers=[gym.Wrapper])


def test_infos_may_change_at_every_step():
    pair, mask = np.array([1, 2]), np.array([False, True])
    script = [
        {"a": pair},
        {"a": pair + 1},
        {"a": pair / 2},
        {"b": pair / 2},
        {"b": pair / 2, "_b": mask},
        {"b": np.ones((2, 3))},
        {"b": {"c": pair}},
        {"b": {"c": pair, "d": mask}},
        {},
        {"b": np.array(["x", None])},
        {"b": np.ones((2, 9000))},
    ]

    class Scripted(Ticks):
        def step(self, actions):
            obs, rewards, *_ = super().step(actions)
            return obs, rewards, mask & False, mask & False, script[actions[0]]

    with Pool(batched(Scripted, 2), **HERE) as envs:
        envs.reset()
        for index, want in enumerate(script):
            got = envs.step([index, 0]).infos
            assert_infos(got, want | {"b": np.array([0, 1.0])} if "_b" in want else want)
