import os
import random
import signal
import threading
import time

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from shmvec import EnvTimeoutError, EpisodeSampler, OUNoise, ParameterEvaluator, UsageError, WorkerDiedError
from tests.episodes import episode_envs
from tests.episodes.episode_envs import (
    FORK,
    Dice,
    Nested,
    ReadsGlobal,
    Restless,
    assert_same_episodes,
    dice,
    die_once,
    hang_once,
    vectors,
)
from tests.interrupts import Interrupter
from tests.support import assert_same, eventually, run_script, start_script


def inline(env_fn, policy, **options):
    return EpisodeSampler(env_fn, policy, num_workers=0, **options)


def sample(env_fn, policy, n, epsilon=None, **options):
    with EpisodeSampler(env_fn, policy, **{"num_workers": 0} | FORK | options) as sampler:
        return sampler.sample(n, epsilon)


def one(obs):
    return 1


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 1} | FORK,
        {"num_workers": 2},
        {"num_workers": 3} | FORK,
        {"num_workers": 2, "caller_steps": True} | FORK,
    ],
    ids=str,
)
def test_an_episode_depends_only_on_the_seed_and_its_number(options):
    want = sample(dice(vectors(7)), Restless(), 60, seed=5, noise=OUNoise())
    with EpisodeSampler(dice(vectors(7)), Restless(), seed=5, noise=OUNoise(), **options) as sampler:
        got = [episode for n in (1, 0, 2, 50, 7) for episode in sampler.sample(n)]
        assert sampler.stats()["steps"] == sum(map(len, got))
    assert_same_episodes(got, want)


def test_every_stream_differs_between_episodes_and_seeds():
    episodes = [each for seed in (0, 1, None) for each in sample(dice(vectors(7)), Restless(), 20, seed=seed)]
    draws = np.array([[*episode.obs[0], *episode.actions[0, 2:]] for episode in episodes])
    assert len(np.unique(draws)) == draws.size
    assert len({episode.actions[0, 1] for episode in episodes}) > 20


def test_each_episode_starts_from_the_policy_as_it_was_and_leaves_the_caller_alone():
    policy = Restless()
    policy.calls = 10
    states = random.getstate(), np.random.get_state()
    for episode in sample(dice(vectors(7), length=3), policy, 3):
        assert episode.actions[:, 0].tolist() == [11, 12, 13]
    assert policy.calls == 10
    assert_same((random.getstate(), np.random.get_state()), states)


def test_cartpole_replays_by_hand():
    def policy(obs):
        return obs[2] > 0

    with gym.make("CartPole-v1") as env:
        for episode in sample(lambda: gym.make("CartPole-v1"), policy, 5, num_workers=2):
            obs, actions, terminated = [env.reset(seed=episode.seed)[0]], [], False
            while not terminated:
                actions.append(int(policy(obs[-1])))
                last, _, terminated, _, _ = env.step(actions[-1])
                obs.append(last)
            got = episode.obs, episode.actions, episode.rewards, episode.terminated, episode.truncated
            assert_same(got, (np.array(obs), np.array(actions), np.ones(len(actions)), True, False))


def test_records_survive_a_policy_and_an_env_that_write_into_them():
    def policy(obs):
        action, obs[:] = obs[:3].copy(), -1
        return action

    (episode,) = sample(dice(vectors(), length=4), policy, 1)
    assert_same(episode.actions, episode.obs[:-1, :3])
    assert len(np.unique(episode.obs)) == 20
    assert_same(episode.rewards, 3 * episode.actions.sum(axis=1))


def test_nested_spaces_and_play_n_episodes():
    with inline(Nested, lambda obs: {"move": obs["pair"][0] - 1, "keys": [1, 0]}) as sampler:
        (episode,) = sampler.sample(1)
        states, actions, rewards = sampler.play_n_episodes(2)
    steps = np.arange(4)
    pair = steps, np.float32([steps, steps]).T
    assert_same(episode.obs, {"pair": pair, "text": ("a", "aa", "aaa", "aaaa")})
    assert_same(episode.actions, {"keys": np.int8([[1, 0]] * 3), "move": steps[:3] - 1})
    assert (episode.terminated, episode.truncated) == (False, True)
    assert [[state["text"] for state in each] for each in states] == [["a", "aa", "aaa"]] * 2
    assert [[action["move"] for action in each] for each in actions] == rewards == [[-1, 0, 1]] * 2


def test_large_episodes_arrive_whole_and_outlive_the_pool():
    class Screen(Dice):
        def __init__(self):
            super().__init__(length=20)
            self.observation_space, self.frame = spaces.Box(0, 255, (300, 300), np.uint8), 0

        def _observe(self):
            self.buffer = np.full((300, 300), self.left, np.uint8)
            return self.buffer

    for episode in sample(Screen, one, 3, num_workers=1):
        assert (episode.obs == np.arange(20, -1, -1)[:, None, None]).all()
        assert episode.obs.flags.writeable


def test_epsilon_is_drawn_for_each_episode():
    space = spaces.Discrete(1000, start=5)
    episodes = sample(dice(space, length=60), lambda obs: 5, 100, 0.3)
    rates = np.array([episode.epsilon for episode in episodes])
    assert 0.1 <= rates.min() < 0.15 and 0.85 < rates.max() <= 0.9
    assert np.abs([(episode.actions != 5).mean() for episode in episodes] - rates).mean() < 0.07
    actions = np.concatenate([episode.actions for episode in episodes])
    assert actions.min() == 5 and 1000 < actions.max() <= 1004
    assert_same_episodes(sample(dice(space, length=60), lambda obs: 5, 9, 0.3, num_workers=2), episodes[:9])


def test_epsilon_covers_nested_discrete_spaces():
    runs = [sample(Nested, lambda obs: {"move": 0, "keys": [0, 0]}, 20, 1) for _ in range(2)]
    assert_same_episodes(*runs)
    assert {move for episode in runs[0] for move in episode.actions["move"]} == {-1, 0, 1}


def test_noise_follows_its_process_and_starts_anew():
    noise = OUNoise(mu=[2, -2], theta=0.25, sigma=0.1)
    episodes = sample(dice(vectors(2), length=30), lambda obs: np.zeros(2, np.float32), 60, noise=noise)
    offsets = np.array([episode.actions for episode in episodes]) - noise.mu
    shocks = offsets[:, 1:] - 0.75 * offsets[:, :-1]
    assert episodes[0].actions.dtype == np.float32
    assert shocks.std() == pytest.approx(0.1, rel=0.05) and abs(shocks.mean()) < 0.01
    assert offsets[:, 0].std() == pytest.approx(0.1, rel=0.15)
    assert offsets[:, -1].std() > 0.125


@pytest.mark.parametrize("shape", [(), (2,)])
def test_noisy_actions_stay_in_bounds(shape):
    env_fn = dice(spaces.Box(-1, 1, shape), length=50)
    (episode,) = sample(env_fn, lambda obs: np.zeros(shape), 1, noise=OUNoise(sigma=3))
    assert (episode.actions.min(), episode.actions.max()) == (-1, 1)


@pytest.mark.parametrize(("cap", "flags"), [(2, (False, True)), (3, (True, False)), (4, (True, False))])
def test_step_cap_and_reward_clipping(cap, flags):
    moves = [[-1.0], [0.25], [1.0]]
    (episode,) = sample(
        dice(vectors(1), length=3), lambda obs: moves.pop(0), 1, max_steps=cap, clip_rewards=True
    )
    assert episode.rewards.tolist() == [-1, 0.75, 1][:cap]
    assert (episode.terminated, episode.truncated) == flags


@pytest.mark.parametrize(("clip", "rewards"), [(2, [-2, 0.75, 2]), (False, [-3, 0.75, 3])])
def test_rewards_are_clipped_to_the_bound_that_was_given(clip, rewards):
    moves = [[-1.0], [0.25], [1.0]]
    (episode,) = sample(dice(vectors(1), length=3), lambda obs: moves.pop(0), 1, clip_rewards=clip)
    assert episode.rewards.tolist() == rewards


@pytest.mark.parametrize("workers", [0, 2])
def test_each_call_sees_what_was_trained_in_place(workers, monkeypatch):
    def actions():
        return {int(action) for episode in sampler.sample(6) for action in episode.actions}

    weights, scale = np.ones(1), 1
    with EpisodeSampler(Dice, lambda obs: int(scale * weights[0]), num_workers=workers) as sampler:
        assert actions() == {1}
        weights += 1
        assert actions() == {2}
        scale = 5
        assert actions() == {10}
        for gain, policy in (3, episode_envs.reads_global), (4, ReadsGlobal()):
            sampler.policy = policy
            monkeypatch.setattr(episode_envs, "GAIN", own := np.full(1, gain))
            assert actions() == {gain}
            own *= 2
            assert actions() == {2 * gain}
            assert episode_envs.GAIN is own
        monkeypatch.setattr(ReadsGlobal, "offset", np.full(1, 100))
        assert actions() == {108}


def test_a_script_with_globals_classes_and_another_module(tmp_path):
    (tmp_path / "model.py").write_text("import numpy as np\nbias = np.zeros(1)\n")
    source = """
        import numpy as np, model, shmvec
        from tests.episodes.episode_envs import dice

        class Oops(Exception):
            pass

        weights, seen = np.ones(1), []

        def policy(obs):
            seen.append(obs)
            if weights[0] < 0:
                raise Oops
            return int(weights[0] + model.bias[0]) + len(seen)

        for workers in 0, 1:
            with shmvec.EpisodeSampler(dice(length=2), policy, num_workers=workers) as sampler:
                weights, model.bias[0] = np.full(1, 10), 100 * (workers + 1)
                print([episode.actions.tolist() for episode in sampler.sample(2)], seen)
                weights *= -1
                try:
                    sampler.sample(1)
                except Oops:
                    print("caught")
    """
    assert run_script(source, tmp_path).splitlines() == [
        "[[111, 112], [111, 112]] []", "caught", "[[211, 212], [211, 212]] []", "caught",
    ]  # fmt: skip


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_names_its_episode_and_costs_nothing(workers):
    want = sample(Dice, one, 6)
    bad = want[4].obs[0, 0]
    with EpisodeSampler(Dice, lambda obs: 1 // int(obs[0] != bad), num_workers=workers, **FORK) as sampler:
        pids = sampler.worker_pids
        with pytest.raises(ZeroDivisionError) as caught:
            sampler.sample(5000)
        assert "In episode 4." in caught.value.__notes__
        sampler.policy = one
        assert_same_episodes(sampler.sample(6), want)
        assert sampler.worker_pids == pids


@pytest.mark.parametrize(
    ("fault", "workers", "options"),
    [(die_once, 1, {}), (die_once, 2, FORK), (hang_once, 2, FORK | {"step_timeout": 0.5})],
)
def test_a_restart_changes_no_result(fault, workers, options, tmp_path):
    env_fn = dice(vectors(7), on_step=fault(tmp_path / "once"))
    with EpisodeSampler(env_fn, Restless(), num_workers=workers, max_restarts=1, **options) as sampler:
        assert_same_episodes(sampler.sample(20), sample(dice(vectors(7)), Restless(), 20))
        assert sampler.stats()["restarts"] == 1


@pytest.mark.parametrize(("fault", "error"), [(die_once, WorkerDiedError), (hang_once, EnvTimeoutError)])
def test_a_fault_without_restarts_is_an_error(fault, error, tmp_path):
    env_fn = dice(on_step=fault(tmp_path / "once"))
    with EpisodeSampler(env_fn, one, num_workers=1, step_timeout=0.3, **FORK) as sampler:
        with pytest.raises(error, match="env 0"):
            sampler.sample(3)
        with pytest.raises(UsageError, match="failed"):
            sampler.sample(1)


def test_the_step_timeout_is_for_a_step_and_not_an_episode():
    env_fn = dice(length=70, on_step=lambda env, action: time.sleep(0.01))
    assert len(sample(env_fn, one, 1, num_workers=1, step_timeout=0.5)[0]) == 70


@pytest.mark.parametrize("workers", [0, 2])
def test_ctrl_c_calls_off_endless_episodes_and_the_next_call_is_right(workers, tmp_path):
    source = f"""
        import pathlib, shmvec
        from tests.episodes.episode_envs import assert_same_episodes, dice

        def on_step(env, action):
            if action == 2:
                env.left = 9
                pathlib.Path("playing").touch()

        with shmvec.EpisodeSampler(dice(on_step=on_step), lambda obs: 2, num_workers={workers}) as sampler:
            try:
                sampler.sample(100)
            except KeyboardInterrupt:
                sampler.policy = lambda obs: 1
            with shmvec.EpisodeSampler(dice(), sampler.policy, num_workers=0) as fresh:
                assert_same_episodes(sampler.sample(9), fresh.sample(9))
            print(sampler.stats()["restarts"])
    """
    with start_script(source, tmp_path, start_new_session=True) as process:
        try:
            assert eventually((tmp_path / "playing").exists)
            os.killpg(process.pid, signal.SIGINT)
            assert process.communicate(timeout=60) == ("0\n", "")
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"env_fn": Dice()}, TypeError, "is a Dice; pass one such as `lambda: gymnasium.make"),
        ({"env_fn": "CartPole-v1"}, TypeError, "lambda: gymnasium.make"),
        ({"policy": None}, TypeError, "policy must be"),
        ({"policy": Restless}, TypeError, "policy must be"),
        ({"policy": lambda obs, lock=threading.Lock(): 0}, TypeError, "cannot be sent.*lock"),  # noqa: B008
        ({"seed": -1}, ValueError, "seed must be"),
        ({"max_steps": 0}, ValueError, "max_steps must be"),
        ({"clip_rewards": "no"}, ValueError, "clip_rewards must be"),
        ({"noise": 0.1}, TypeError, "OUNoise"),
        ({"noise": OUNoise()}, ValueError, "use epsilon"),
        ({"noise": OUNoise(mu=[0, 0]), "env_fn": dice(vectors())}, ValueError, r"mu has shape \(2,\)"),
        ({"num_worker": 1}, TypeError, "did you mean 'num_workers'"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        inline(**{"env_fn": Dice, "policy": one} | arguments)


@pytest.mark.parametrize("arguments", [{"sigma": -1}, {"theta": 3}, {"mu": np.nan}, {"mu": "0"}])
def test_bad_noise(arguments):
    with pytest.raises(ValueError, match=f"{next(iter(arguments))} must be finite"):
        OUNoise(**arguments)


def test_bad_calls_lose_nothing():
    with inline(Dice, one) as sampler:
        for n in -1, 1.5, True, 10**12:
            with pytest.raises(ValueError, match="n must be"):
                sampler.sample(n)
        for epsilon in -0.1, 2, np.nan, "0.1", [0.1]:
            with pytest.raises(ValueError, match="epsilon must be"):
                sampler.sample(1, epsilon)
        for action, message in (
            ([0.5, 0.5], r"shape \(2,\).*torch_policy"),
            (0.5, "cannot"),
            (None, "is None"),
        ):
            sampler.policy = lambda obs, action=action: action
            with pytest.raises(ValueError, match=f"the policy's action.*{message}"):
                sampler.sample(1)
        sampler.policy = one
        assert_same_episodes(sampler.sample(2), sample(Dice, one, 2))
    with pytest.raises(UsageError, match="closed"):
        sampler.sample(1)
    with pytest.raises(ValueError, match="OUNoise"):
        sample(dice(vectors()), one, 1, 0.1)


def test_an_observation_that_does_not_fit_is_an_error():
    def shrink(env, action):
        env.buffer, env._observe = np.zeros(1), lambda: env.buffer

    with pytest.raises(ValueError, match=r"env 0: observation has shape \(1,\), but its space says \(4,\)"):
        sample(dice(on_step=shrink), one, 1)


def test_attributes_that_an_episode_gives_to_code_are_dropped():
    class Memory:
        pass

    def policy(obs):
        policy.calls = getattr(policy, "calls", 0) + 1
        Memory.calls = getattr(Memory, "calls", 0) + 10
        return policy.calls + Memory.calls

    assert [episode.actions.tolist() for episode in sample(dice(length=2), policy, 2)] == [[11, 22]] * 2
    assert not vars(policy)


def test_a_module_that_is_held_or_passed_is_read_as_it_is_now(monkeypatch):
    class Holder:
        def __init__(self):
            self.config = episode_envs

        def __call__(self, obs):
            return int(self.config.GAIN[0])

    def gain_of(config):
        return int(config.GAIN[0])

    monkeypatch.setattr(episode_envs, "GAIN", np.full(1, 7.0))
    with EpisodeSampler(dice(length=1), one, num_workers=1) as sampler:
        for sampler.policy in Holder(), lambda obs: gain_of(episode_envs):
            assert sampler.sample(1)[0].actions.tolist() == [7]


@pytest.mark.parametrize("accelerate", [True, False])
def test_stats_list_the_accelerated_classes(accelerate):
    def env_fn():
        return gym.wrappers.ClipAction(gym.make("Pendulum-v1"))

    with (
        EpisodeSampler(env_fn, one, num_workers=1, accelerate=accelerate) as sampler,
        ParameterEvaluator(env_fn, num_workers=1, accelerate=accelerate) as evaluator,
    ):
        assert sampler.stats()["accelerated"] == (classes := evaluator.stats()["accelerated"])
    assert "ClipAction" in classes if accelerate else classes == []


def test_an_interrupt_as_a_call_returns_counts_no_episode():
    def make():
        return EpisodeSampler(lambda: gym.make("CartPole-v1"), lambda obs: 0, num_workers=0)

    interrupter, seeds = Interrupter("workers/gate.py", "episodes/trials.py"), []
    with make() as troubled, make() as calm:
        while interrupter.run(lambda: seeds.append(troubled.sample(1)[0].seed)):
            pass
        seeds.append(troubled.sample(1)[0].seed)
        assert seeds == [episode.seed for episode in calm.sample(2)]
    assert len(interrupter.visited) > 5
