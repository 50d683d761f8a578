"""What one worker samples. The local worker runs the same code as any other, and needs no process."""

import itertools
import random

import gymnasium as gym
import imageio
import ml_dtypes
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from shmvec import EpisodeSampler, Fragment, UsageError, WorkerSet, torch_policy
from tests.support import Counter
from tests.workerset.parts import (
    Constant,
    Nested,
    Noisy,
    Relay,
    alone,
    assert_same_fragments,
    cartpole,
    lean,
    nested_policy,
)


def test_fragments_have_a_fixed_length_and_go_on_where_the_last_ended():
    with alone(envs_per_worker=2, fragment_length=4) as workers:
        workers.local_worker().get_policy().value[0] = 7
        (first, other), (second, _) = workers.sample(), workers.sample()
    assert first.obs.tolist() == [[0, 0, 0, -1], [0, 0, 1, 7], [0, 0, 2, 7], [0, 1, 0, -1]]
    assert first.next_obs[:, 1:3].tolist() == [[0, 1], [0, 2], [0, 3], [1, 1]]
    assert first.rewards.tolist() == [1, 2, 3, 1]
    assert first.terminated.tolist() == [False, False, True, False]
    assert (first.last_rows.tolist(), other.last_rows.tolist()) == ([2, 3], [3])
    assert (first.t.tolist(), second.t.tolist()) == ([0, 1, 2, 0], [1, 2, 0, 1])
    assert second.obs[0].tolist() == first.next_obs[-1].tolist()
    assert second.episode_ids[0] == first.episode_ids[-1] != first.episode_ids[0]
    assert (other.worker_index, other.vector_index, other.agent_id) == (0, 1, None)


def test_fragments_equal_a_serial_run():
    with alone(cartpole, lean, envs_per_worker=3, fragment_length=60) as workers:
        samples = [workers.sample() for _ in range(2)]
        seeds = workers.foreach_env(lambda env: env.unwrapped.np_random_seed)[0]
    for seed, parts in zip(seeds, zip(*samples, strict=True), strict=True):
        env, whole = cartpole(None), Fragment.concat(parts)
        obs, next_obs = env.reset(seed=seed)[0], whole.next_obs
        for t in range(120):
            assert whole.obs[t].tobytes() == obs.tobytes()
            obs, reward, terminated, truncated, _ = env.step(int(obs[2] > 0))
            assert next_obs[t].tobytes() == obs.tobytes()
            assert (whole.rewards[t], whole.terminated[t], whole.truncated[t]) == (
                reward,
                terminated,
                truncated,
            )
            obs = env.reset()[0] if terminated else obs
        assert whole.terminated.sum() > 1


def test_complete_episodes_reach_the_length_and_stop_at_an_end():
    with alone(envs_per_worker=3, fragment_length=5, batch_mode="complete_episodes") as workers:
        for _ in range(2):
            fragments = workers.sample()
            assert [[len(episode) for episode in f.split()] for f in fragments] == [[3, 3], [4, 4], [5]]
            assert all(f.t[0] == 0 and f.terminated[-1] for f in fragments)
        assert workers.stats()["steps"] == 38


@pytest.mark.parametrize(("clip", "rewards"), [(True, [1, 1, 1]), (1.5, [1, 1.5, 1]), (False, [1, 2, 1])])
def test_max_steps_truncates_and_only_fragments_have_clipped_rewards(clip, rewards):
    with alone(fragment_length=3, max_steps=2, clip_rewards=clip) as workers:
        (fragment,) = workers.sample()
        (episode,) = workers.finished_episodes()
        assert workers.finished_episodes() == []
    assert fragment.rewards.tolist() == rewards
    assert (fragment.truncated.tolist(), fragment.terminated.any()) == ([False, True, False], False)
    assert (episode.length, episode.total_reward, episode.id) == (2, 3, fragment.episode_ids[0])


class Echo(Counter):
    action_space = spaces.Box(np.float32([0, -np.inf, 2]), np.float32([10, np.inf, 4]))

    def step(self, action):
        return *super().step(0)[:4], {"got": action}


@pytest.mark.parametrize(
    ("rescale", "clip", "got"),
    [(False, False, [-1, 5, 2]), (False, True, [0, 5, 2]), (True, False, [0, 5, 5]), (True, True, [0, 5, 4])],
)
def test_envs_get_fitted_actions_and_fragments_the_policys_own(rescale, clip, got):
    options = {"rescale_actions": rescale, "clip_actions": clip, "fragment_length": 1}
    with alone(lambda _: Echo(), lambda obs: [[-1, 5, 2]], **options) as workers:
        (fragment,) = workers.sample()
    assert (fragment.infos[0]["got"].tolist(), fragment.actions.tolist()) == (got, [[-1, 5, 2]])


def test_a_policy_that_reuses_its_output_and_spoils_its_input_changes_nothing():
    out = np.zeros(1, np.int64)

    def policy(obs):
        out[:], obs[:] = obs[:, 2], 99
        return out, {"again": out}

    with alone(policies=policy, fragment_length=3) as workers:
        (fragment,) = workers.sample()
    assert fragment.actions.tolist() == fragment.extras["again"].tolist() == [0, 1, 2]
    assert fragment.obs[:, 2].tolist() == [0, 1, 2]


def test_nested_spaces_and_infos():
    with alone(Nested, nested_policy, fragment_length=7, envs_per_worker=2) as workers:
        fragment = workers.sample()[1]
    assert fragment.obs["image"].shape == (7, 32, 32, 3)
    assert fragment.obs["pair"][1].dtype == np.float16
    assert fragment.next_obs["text"][:4].tolist() == fragment.obs["text"][1:5].tolist()
    assert (fragment.actions[1]["x"].dtype, fragment.extras) == (np.float32, {})
    assert [list(info) for info in fragment.infos[2:6]] == [[], ["n", 3], ["a"], ["n", 3]]


def test_a_torch_module_gets_tensors_and_the_trainers_generators_are_left_alone():
    class Net(torch.nn.Linear):
        def __init__(self, observation_space, action_space):
            super().__init__(4, 2)

        def forward(self, obs):
            logits = super().forward(obs)
            return torch.distributions.Categorical(logits=logits).sample(), {"logits": logits}

    def run(trainer_seed):
        for seed in random.seed, np.random.seed, torch.manual_seed:
            seed(trainer_seed)
        with alone(policies=Net, fragment_length=30) as workers:
            return workers.sample(), (random.random(), np.random.rand(), torch.rand(1).item())

    (one, draws), (other, _) = run(1), run(2)
    assert_same_fragments(one, other)
    own = torch.rand(1, generator=torch.Generator().manual_seed(1)).item()
    assert draws == (random.Random(1).random(), np.random.RandomState(1).rand(), own)


def test_a_torch_module_gets_integers_and_texts_as_they_are():
    class Net(torch.nn.Linear):
        def forward(self, obs):
            seen.append((obs["image"].dtype, obs["pair"][1].dtype, obs["text"].dtype))
            return nested_policy(obs)

    seen = []
    with alone(Nested, Net(1, 1).double(), fragment_length=1) as workers:
        workers.sample()
    assert seen == [(torch.uint8, torch.float64, object)]


def test_a_seed_that_was_drawn_repeats_the_run():
    with (
        alone(cartpole, Noisy, seed=None) as drawn,
        alone(cartpole, Noisy, seed=np.int64(drawn.seed)) as again,
    ):
        assert_same_fragments(again.sample(), drawn.sample())


def test_torch_policy_acts_on_each_row():
    net = torch.nn.Linear(4, 2, bias=False)
    net.weight.data = torch.tensor([[0, 0, 0, 0], [0, 0, 1.0, 0]])
    with alone(cartpole, torch_policy(net, "logits", deterministic=True), envs_per_worker=3) as workers:
        batch = Fragment.concat(workers.sample())
    assert batch.actions.tolist() == lean(batch.obs).tolist()


def test_weights_are_a_copy_even_if_the_policy_hands_out_its_own():
    class Managed(Constant):
        def get_weights(self):
            return self.value

        def set_weights(self, weights):
            self.value[:] = weights

    with alone(policies=Managed) as workers:
        local = workers.local_worker()
        saved = local.get_weights()
        local.get_policy().value += 1
        local.set_weights(saved)
        assert local.get_policy().value == [0]


@pytest.mark.parametrize(
    ("kind", "leaf", "size", "message"),
    [
        (None, "obs", 4, "has no filter"),
        ("mean_std", "obs", 3, "shapes"),
        ("mean_std", "obs[0]", 4, "shapes"),
    ],
)
def test_a_filter_that_does_not_fit_is_refused(kind, leaf, size, message):
    with alone(observation_filter=kind) as workers:
        with pytest.raises(ValueError, match=message):
            workers.set_filters({"default": {leaf: {"count": 2, "mean": [0] * size, "squares": [1] * size}}})
        assert workers.get_filters() == {}


def test_the_filter_can_be_saved_and_applied():
    with alone(observation_filter="mean_std", fragment_length=8) as workers:
        (fragment,) = workers.sample()
        state, seen = workers.get_filters(), workers.local_worker().filter_obs(np.array([0, 2, 2, 0.0]))
        assert workers.local_worker().observation_spaces["default"] == spaces.Box(-10, 10, (4,), np.float64)
    assert (state["default"]["obs"]["count"], state["default"]["obs"]["mean"][2]) == (9, pytest.approx(1))
    assert seen[2] == pytest.approx(1 / np.std([0, 1, 2]))
    assert seen.tolist() == fragment.last_obs[-1].tolist()
    with alone(observation_filter="mean_std") as workers:
        workers.set_filters(state)
        assert workers.local_worker().filter_obs(np.array([0, 2, 2, 0.0])).tolist() == seen.tolist()


def test_callbacks_come_in_order():
    log = []

    class Callbacks:
        def on_episode_start(self, worker, episode):
            log.append(f"start {episode.length}")

        def on_episode_step(self, worker, episode):
            episode.user_data.setdefault("totals", []).append(episode.total_reward)

        def on_episode_end(self, worker, episode):
            log.append(f"end {episode.length} {episode.info}")

        def postprocess_fragment(self, worker, fragment):
            return fragment[1:]

        def on_sample_end(self, worker, fragments):
            log.append(f"sample {len(fragments[0])}")

    config = {"on_step": lambda env: {"t": env.t}}
    with alone(callbacks=Callbacks, fragment_length=4, env_config=config) as workers:
        assert workers.sample()[0].t.tolist() == [1, 2, 0]
        assert workers.finished_episodes()[0].user_data == {"totals": [1, 3, 6]}
    assert log == ["start 0", "end 3 {'t': 3}", "start 0", "sample 3"]


def test_videos_are_of_every_nth_episode_of_the_first_env(tmp_path):
    def creator(context):
        return gym.make("CartPole-v1", render_mode="rgb_array")

    options = {"video_folder": tmp_path, "video_every": 2, "max_steps": 3, "fragment_length": 10}
    with alone(creator, lean, envs_per_worker=2, **options) as workers:
        workers.sample()
    videos = sorted(tmp_path.rglob("*.mp4"))
    assert [str(video.relative_to(tmp_path)) for video in videos] == [
        f"worker-0/rl-video-episode-{k}.mp4" for k in (0, 2)
    ]
    assert len(imageio.mimread(videos[0])) == 4


def relay(**options):
    policies = {"narrow": Constant, "wide": Constant}
    mapping = {"early": "narrow", "late": "narrow", "wide": "wide"}.get
    return alone(Relay, policies, policy_mapping_fn=mapping, **options)


def test_agents_come_and_go_under_their_own_policies():
    with relay(fragment_length=5, envs_per_worker=2, policies_to_train=["wide"]) as workers:
        workers.local_worker().set_weights({"narrow": {"value": [1]}, "wide": {"value": [2]}})
        assert workers.sync_weights(["wide"]) == 1
        early, late, wide = workers.sample()[3:]
        received = workers.foreach_env(lambda env: env.received)[0][1]
        assert workers.finished_episodes()[0].agent_rewards == {"early": 3, "late": 9, "wide": 10}
        assert (
            workers.foreach_trainable_policy(lambda _, name: name) == workers.trainable_policies() == ["wide"]
        )
    assert received[:3] == [
        {"early": 1, "wide": 2},
        {"early": 1, "wide": 2, "late": 1},
        {"wide": 2, "late": 1},
    ]
    assert [(f.agent_id, f.policy_id, f.weights_version) for f in (early, late, wide)] == [
        ("early", "narrow", 0),
        ("late", "narrow", 0),
        ("wide", "wide", 1),
    ]
    assert (early.obs[:, 0].tolist(), early.next_obs[:, 0].tolist()) == ([0, 1, 0], [1, 2, 1])
    assert early.terminated.tolist() == [False, True, False]
    assert (late.rewards.tolist(), late.truncated.tolist()) == ([2, 3, 4], [False, False, True])
    assert (late.next_obs[:, 0].tolist(), late.t.tolist()) == ([2, 3, 4], [0, 1, 2])
    assert wide.infos == [{"who": "wide"}] * 5


def test_max_steps_ends_every_agent():
    with relay(fragment_length=1, max_steps=3, batch_mode="complete_episodes") as workers:
        ends = [(len(f), f.terminated[-1], f.truncated[-1]) for f in workers.sample()]
    assert ends == [(2, True, False), (2, False, True), (3, False, True)]


def test_a_real_pettingzoo_env_with_a_policy_named_after_each_agent():
    from mpe2 import simple_speaker_listener_v4

    def build(observation_space, action_space):
        return lambda obs: [action_space.sample() for _ in obs]

    policies = {"speaker_0": build, "listener_0": build}
    with alone(lambda _: simple_speaker_listener_v4.parallel_env(), policies, fragment_length=30) as workers:
        speaker, listener = workers.sample()
    assert (speaker.obs.shape, listener.obs.shape, listener.truncated.nonzero()[0]) == ((30, 3), (30, 11), 24)


def test_after_an_env_raises_the_next_sample_has_new_envs_and_seeds():
    def on_step(env):
        if env.episode == 1:
            raise KeyError("boom")

    with alone(fragment_length=2, env_config={"on_step": on_step}) as workers:
        (before,) = workers.sample()
        with pytest.raises(KeyError, match="boom"):
            workers.sample()
        (after,) = workers.sample()
    assert after.t.tolist() == [0, 1] and after.episode_ids[0] != before.episode_ids[0]


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (
            lambda obs: 0,
            r"policy 'default', given a batch of 2 .* action has shape \(\), but must have \(2,\)",
        ),
        (lambda obs: [0.5, 1], "holds float64 values that its space's int64 cannot represent"),
        (lambda obs: ([0, 0], {"v": 1.0}), "the extra 'v' has shape"),
        (lambda obs: ([0, 0], {f"v{obs[0, 2]}": [1, 1]}), "return the same at each step"),
    ],
)
def test_a_wrong_answer_names_the_policy(policy, message):
    with alone(policies=policy, envs_per_worker=2) as workers, pytest.raises(ValueError, match=message):
        workers.sample()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env_creator": Counter()}, "lambda context: gymnasium.make"),
        ({"env_creator": None}, "env_creator may be None only"),
        ({"env_creator": lambda: Counter()}, r"env_creator must take \(context\)"),
        ({"policy_mapping_fn": lambda agent_id, episode: 0}, r"must take \(agent_id\)"),
        ({"policies": type("Bare", (), {})}, r"must take \(observation_space, action_space\)"),
        ({"policies": {}}, "policies is empty"),
        ({"policies": 3}, "policy 'default' is a int"),
        ({"backend": "mpi"}, "backend must be 'local' or 'ray'"),
        ({"fragment_length": 0}, "fragment_length must be an integer of at least 1"),
        ({"batch_mode": "whole"}, "batch_mode must be"),
        ({"clip_rewards": -1}, "clip_rewards must be"),
        ({"policies_to_train": ["x"]}, r"names the policy 'x', but the ids are \['default'\]"),
        ({"policies_to_train": "default"}, "must be a list of policy ids"),
        ({"callbacks": {"on_episode_ends": print}}, "callbacks may have"),
        ({"max_restart": 1}, "did you mean 'max_restarts'"),
        ({"caller_steps": True}, "does not take the option"),
        ({"env_creator": Relay}, "give each kind of agent its own policy"),
        ({"env_creator": Relay, "policies": {"a": lean, "b": lean}}, "Pass policy_mapping_fn"),
        ({"input": {"sampler": 0}}, "not all 0"),
        ({"input": 3}, "input must be"),
        ({"validate_env": lambda env: int("x")}, "invalid literal"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        alone(**options)


def test_a_stopped_set_refuses_work_and_keeps_its_policies():
    with alone() as workers:
        workers.stop()
    for call in workers.sample, workers.local_worker().sample, lambda: workers.foreach_env(id):
        with pytest.raises(UsageError, match="is stopped"):
            call()
    assert workers.local_worker().get_weights()["default"]["value"] == 0


def test_slices_of_a_fragment_join_to_the_same_steps():
    with alone(cartpole, Noisy, fragment_length=50, max_steps=9) as workers:
        (whole,) = workers.sample()

    @settings(max_examples=30)
    @given(st.sets(st.integers(1, 49), max_size=5))
    def check(cuts):
        edges = [0, *sorted(cuts), 50]
        joined = Fragment.concat(whole[a:b] for a, b in itertools.pairwise(edges))
        assert_same_fragments([joined], [whole], "last_rows", "last_obs")
        assert joined.next_obs.tobytes() == whole.next_obs.tobytes()

    check()
    with pytest.raises(IndexError, match="consecutive rows"):
        whole[::2]


def test_a_gymnasium_env_is_not_asked_for_possible_agents():
    class Team(gym.Wrapper):
        possible_agents = ("left", "right")

    with alone(lambda context: Team(cartpole(context)), lean, fragment_length=2) as workers:
        assert [fragment.agent_id for fragment in workers.sample()] == [None]


def test_actions_in_the_bfloat16_of_jax_become_float32_in_episodes_and_fragments():
    def pendulum(context=None):
        return gym.make("Pendulum-v1", max_episode_steps=2)

    def half(obs):
        return np.full((*obs.shape[:-1], 1), 0.5, ml_dtypes.bfloat16)

    with EpisodeSampler(pendulum, half, num_workers=0) as sampler:
        (episode,) = sampler.sample(1)
    with WorkerSet(pendulum, half, num_workers=0, fragment_length=2) as workers:
        (fragment,) = workers.sample()
    for actions in episode.actions, fragment.actions:
        assert actions.dtype == np.float32 and actions.tolist() == [[0.5], [0.5]]
