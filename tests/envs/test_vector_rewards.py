import copy
from functools import partial

import gymnasium as gym
import mo_gymnasium as mo
import numpy as np
import pytest
from gymnasium import spaces
from mo_gymnasium.wrappers import LinearReward, MONormalizeReward, MORecordEpisodeStatistics
from mo_gymnasium.wrappers import vector as mo_vector

import shmvec
from tests.envs.reward_envs import Objectives, Serial, Summed, assert_rollouts_are_serial
from tests.support import Counter, assert_same

pytestmark = pytest.mark.filterwarnings("ignore:.*precision lowered")

INLINE = {"num_workers": 0}


def treasure():
    return mo.make("deep-sea-treasure-v0", max_episode_steps=7)


def linear_treasure():
    return LinearReward(treasure(), np.array([0.7, 0.3]))


def by_sign(obs):
    return (obs[:, 0] > 0).astype(int)


def assert_rows_are_serial(batch, serial, actions):
    for row, env in enumerate(batch.env_ids):
        want = serial[env].step(actions[env])
        for got, expected in zip(batch[:4], want, strict=True):
            np.testing.assert_array_equal(got[row], np.asarray(expected), strict=True)


@pytest.mark.parametrize("make", [Objectives, Summed])
def test_whole_steps_subsets_and_first_ready_batches_equal_a_serial_run(make):
    serial, rng = [Serial(make, 3 + env) for env in range(5)], np.random.default_rng(0)
    with shmvec.Pool([make] * 5, batch_size=2, num_workers=2) as pool:
        pool.reset(seed=3)
        for step in range(30):
            actions = rng.integers(3, size=5)
            env_ids = rng.permutation(5)[:3] if step % 2 else None
            batch = pool.step(actions if env_ids is None else actions[env_ids], env_ids)
            assert_rows_are_serial(batch, serial, actions)
        pool.send(actions)
        for _ in range(30):
            assert_rows_are_serial(batch := pool.recv(), serial, actions)
            pool.send(actions[batch.env_ids], batch.env_ids)
        assert_same(pool.reset(env_ids=[4, 0]).rewards, np.zeros((2, 3) if make is Objectives else 2))


@pytest.mark.parametrize(
    ("make", "before", "after"),
    [
        (treasure, (2,), (2,)),
        (lambda: gym.wrappers.FlattenObservation(treasure()), (2,), (2,)),
        (lambda: MORecordEpisodeStatistics(treasure()), (), (2,)),
        (linear_treasure, (), ()),
        (lambda: gym.wrappers.TransformReward(treasure(), np.sum), (), ()),
        (Objectives, (), (3,)),
        (Summed, (), ()),
    ],
)
def test_the_zeros_of_a_reset_are_vectors_only_if_the_rewards_are_sure_to_be(make, before, after):
    with shmvec.Pool([make] * 4, **INLINE) as pool:
        assert_same(pool.reset().rewards, np.zeros((4, *before)))
        assert pool.step([0] * 4).rewards.shape == (4, *after)
        assert_same(pool.reset().rewards, np.zeros((4, *after)))


@pytest.mark.parametrize(("restart", "fault"), [("worker", "exit"), ("env", "raise")])
def test_a_restart_reports_a_vector_of_zeros_and_goes_on_as_a_serial_run(restart, fault):
    serial, actions = [Serial(Objectives, env) for env in range(2)], [1, 2]
    with shmvec.Pool([Objectives] * 2, num_workers=2, max_restarts=1, restart=restart) as pool:
        pool.reset(seed=0)
        assert_rows_are_serial(pool.step(actions), serial, actions)
        pool.call("spoil", fault, env_ids=1)
        batch = pool.step(actions)
        assert batch.rewards.tolist() == [serial[0].step(1)[1].tolist(), [0, 0, 0]] and batch.truncated[1]
        serial[1] = Serial(Objectives, pool.get_attr("last_seed", 1)[0])
        for _ in range(12):
            assert_rows_are_serial(pool.step(actions), serial, actions)


@pytest.mark.parametrize("env_id", ["deep-sea-treasure-v0", "minecart-deterministic-v0", "mo-hopper-v5"])
def test_mo_gymnasium_equals_its_own_vector_env_under_its_wrappers(env_id):
    def make():
        return MONormalizeReward(mo.make(env_id, max_episode_steps=9), idx=0)

    theirs = mo_vector.MORecordEpisodeStatistics(mo_vector.MOSyncVectorEnv([make] * 3), gamma=0.9)
    with shmvec.ShmVectorEnv([make] * 3, **INLINE) as envs:
        ours = mo_vector.MORecordEpisodeStatistics(envs, gamma=0.9)
        assert envs.reward_space == theirs.unwrapped.reward_space and envs.metadata == theirs.metadata
        assert_same(ours.reset(seed=1), theirs.reset(seed=1))
        theirs.action_space.seed(1)
        for _ in range(25):
            actions = theirs.action_space.sample()
            got, want = ours.step(actions), theirs.step(actions)
            for result in got, want:
                result[4].get("episode", {}).pop("t", None)
            assert_same(got, want)
        assert ours.episode_count >= 6


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_wrapper_that_reduces_the_reward_gives_scalars(mode):
    theirs = gym.vector.SyncVectorEnv([linear_treasure] * 3, autoreset_mode=mode)
    with shmvec.ShmVectorEnv([linear_treasure] * 3, autoreset_mode=mode, **INLINE) as envs:
        assert_same(envs.reset(seed=1), theirs.reset(seed=1))
        for actions in np.random.default_rng(0).integers(4, size=(20, 3)):
            assert_same(envs.step(actions), theirs.step(actions))


@pytest.mark.parametrize("shape", [(), (1,)])
def test_a_reward_space_of_one_number_changes_nothing(shape):
    def make():
        env = gym.wrappers.TransformReward(Counter(), lambda reward: np.full(shape, reward))
        env.reward_space = spaces.Box(0, 9, shape)
        return env

    with shmvec.ShmVectorEnv([make] * 2, **INLINE) as envs:
        envs.reset()
        assert_same(envs.step([0, 0])[1], np.ones(2))


def test_accelerated_wrappers_take_vector_rewards():
    def make():
        env = gym.wrappers.ClipReward(gym.wrappers.RecordEpisodeStatistics(Objectives()), -50.0, 50.0)
        return gym.wrappers.NormalizeObservation(gym.wrappers.TimeLimit(env, 4))

    serial = [Serial(make, env) for env in range(2)]
    with shmvec.Pool([make] * 2, **INLINE) as pool:
        pool.reset(seed=0)
        for _ in range(12):
            assert_rows_are_serial(pool.step([0, 1]), serial, [0, 1])
        assert pool.stats()["accelerated"]


@pytest.mark.parametrize(("make", "dtype"), [(treasure, np.float32), (Objectives, np.float64)])
def test_shm_vec_env_stacks_the_rewards_in_their_own_dtype(make, dtype):
    serial = [Serial(make, env) for env in range(2)]
    with shmvec.ShmVecEnv([make] * 2, **INLINE) as envs:
        envs.seed(0)
        envs.reset()
        for _ in range(12):
            want = np.array([env.step(1)[1] for env in serial], dtype)
            assert_same(envs.step(np.ones(2, int))[1], want)


def test_plain_vec_env_gives_a_row_of_rewards_for_each_env():
    serial = [Serial(Objectives, env) for env in range(2)]
    with shmvec.PlainVecEnv([Objectives] * 2, **INLINE) as envs:
        envs.reset(seed=0)
        for _ in range(12):
            assert_same(envs.step([1, 1])[1], np.array([env.step(1)[1] for env in serial]))


@pytest.mark.parametrize(
    ("make", "settings"),
    [(Objectives, {}), (Objectives, {"groups": 2}), (Objectives, {"batch_size": 2}), (Summed, {})],
)
def test_rollouts_equal_a_serial_run(make, settings):
    with shmvec.RolloutCollector([make] * 4, 7, seed=2, num_workers=2, **settings) as collector:
        rollouts = [collector.collect(by_sign, in_workers=not settings), collector.collect(by_sign)]
        rollouts.append(collector.collect_async(by_sign, in_workers=not settings).result())
    assert_rollouts_are_serial(rollouts, make, 2)
    assert all(rollout.rewards.flags.c_contiguous for rollout in rollouts)


def test_returns_take_their_shape_from_the_first_reward_even_if_a_restart_comes_before_it():
    with shmvec.RolloutCollector([Objectives], 1, num_workers=1, max_restarts=1) as collector:
        collector.call("spoil", "exit")
        assert collector.collect(by_sign).restarted.all()
        seed = collector.get_attr("last_seed")[0]
        assert_rollouts_are_serial([collector.collect(by_sign) for _ in range(12)], Objectives, seed)


def test_a_loaded_collector_goes_on_with_the_returns_of_running_episodes():
    with shmvec.RolloutCollector([Objectives] * 3, 4, seed=0, **INLINE) as collector:
        first, state = collector.collect(by_sign), collector.state_dict()
    with shmvec.RolloutCollector([Objectives] * 3, 6, **INLINE) as collector:
        collector.load_state_dict(state)
        assert_rollouts_are_serial([first, collector.collect(by_sign)], Objectives, 0)


def test_a_copy_gives_rewards_in_the_same_dtype():
    with shmvec.ShmVectorEnv([treasure] * 2, **INLINE) as envs:
        envs.reset(seed=0)
        with copy.deepcopy(envs) as twin:
            assert_same(twin.step([1, 3]), envs.step([1, 3]))


def test_a_normaliser_divides_all_objectives_by_one_scale():
    normalizer = shmvec.Normalizer(observations=False, gamma=0.9, clip=None)
    with shmvec.RolloutCollector([Objectives] * 3, 8, seed=0, normalizer=normalizer, **INLINE) as collector:
        discounted, seen = np.zeros((3, 3)), []
        for _ in range(2):
            rollout = collector.collect(by_sign)
            for rewards, ended in zip(
                rollout.raw_rewards, rollout.terminated | rollout.truncated, strict=True
            ):
                seen.append(discounted + rewards)
                discounted = np.where(ended[:, None], 0, 0.9 * seen[-1])
            np.testing.assert_allclose(rollout.rewards, rollout.raw_rewards / np.std(seen))


def rewarding(*rewards):
    """An env with a reward_space of three numbers, which gives these rewards in turn."""
    return lambda: gym.wrappers.TransformReward(
        Objectives(), partial(lambda left, _: next(left), iter(rewards))
    )


@pytest.mark.parametrize(("value", "name"), [(np.nan, "the reward"), (1e300, "the discounted return")])
def test_a_normaliser_names_the_env_whose_objective_it_cannot_scale(value, name):
    env_fns = [Objectives, rewarding([0, 0, 0], [0, 0, value]), Objectives]
    with (
        shmvec.RolloutCollector(env_fns, 2, normalizer=shmvec.Normalizer(), **INLINE) as collector,
        pytest.raises(ValueError, match=f"env 1: {name}"),
    ):
        collector.collect(by_sign)


@pytest.mark.parametrize(
    ("env_fns", "message"),
    [
        (
            [Objectives, rewarding([1, 2])],
            r"env 1: the reward must .* shape \(3,\) of the env's reward_space",
        ),
        ([Objectives, rewarding(["a", "b", "c"])], "env 1: the reward must"),
        ([Objectives, rewarding([1, 2, 3], 0)], "env 1: the reward is 0, but the earlier ones were vectors"),
        ([rewarding(0, [1, 2, 3])], "env 0: the reward is .* but the earlier ones were single numbers"),
        ([rewarding([1, 2, 3], [4])], "env 0: the reward is .* but the earlier ones were vectors"),
        ([Summed, Objectives], "env 1 gives vector rewards, but env 0 gives single numbers"),
    ],
)
def test_rewards_of_the_wrong_shape_are_never_broadcast(env_fns, message):
    with shmvec.Pool(env_fns, **INLINE) as pool, pytest.raises(ValueError, match=message):
        pool.reset()
        for _ in range(2):
            pool.step([0] * len(env_fns))


def drive():
    with shmvec.Driver([Objectives], **INLINE) as driver:
        driver.reset()
        driver(lambda carry, obs, **_: (carry, {"action": np.zeros(1, int)}, {}), steps=3)


def sample_episodes():
    with shmvec.EpisodeSampler(Objectives, lambda obs: 0, **INLINE) as sampler:
        sampler.sample(1)


def sample_fragments():
    with shmvec.WorkerSet(lambda config: Objectives(), by_sign, num_workers=0) as workers:
        workers.sample()


def step_a_batch():
    make = lambda n: mo_vector.MOSyncVectorEnv([treasure] * n)  # noqa: E731
    with shmvec.ShmVectorEnv(shmvec.batched(make, 2), **INLINE) as envs:
        envs.reset()
        envs.step([0, 0])


@pytest.mark.parametrize("use", [drive, sample_episodes, sample_fragments, step_a_batch])
def test_the_classes_that_take_no_vector_rewards_say_so(use):
    with pytest.raises(ValueError, match="vector rewards"):
        use()


@pytest.mark.parametrize("make", [Objectives, Summed])
def test_a_batch_of_no_rows_and_a_copy_have_the_shape_of_the_rewards(make):
    with shmvec.Pool([make] * 2, **INLINE) as pool:
        pool.reset()
        shape = pool.step([0, 0]).rewards.shape
        assert_same(pool.recv(at_least=0).rewards, np.zeros((0, *shape[1:])))
        with copy.deepcopy(pool) as twin:
            assert_same(twin.reset().rewards, np.zeros(shape))
