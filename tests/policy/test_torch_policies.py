import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from torch import nn

from shmvec import EpisodeSampler, ParameterEvaluator, torch_policy
from shmvec.policy.weights import get_weights, set_weights
from tests.episodes.episode_envs import Dice, assert_same_episodes, dice, vectors
from tests.support import assert_same, run_script

OBS = np.zeros(4)


def constant(*outputs):
    layer = nn.Linear(4, len(outputs))
    with torch.no_grad():
        layer.weight.zero_()
        layer.bias.copy_(torch.tensor(outputs))
    return layer


class Fixed(nn.Module):
    """As `constant`, without the product, which takes milliseconds in bfloat16."""

    def __init__(self, *outputs):
        super().__init__()
        self.outputs = nn.Parameter(torch.tensor(outputs))

    def forward(self, obs):
        return self.outputs + obs.sum()


def refusing_pickling():
    return nn.Sequential(
        nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)), torch.jit.script(nn.Linear(3, 2))
    )


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_workers_follow_training_and_agree_with_the_caller():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.drop, self.head = nn.GRUCell(4, 8), nn.Dropout(), nn.Linear(8, 2)
            self.hidden, self.generator = None, torch.Generator()

        def forward(self, obs):
            self.hidden = self.cell(obs, self.hidden)
            return self.head(self.drop(self.hidden)) + torch.rand(2, generator=self.generator)

    def cartpole():
        return gym.make("CartPole-v1")

    torch.manual_seed(0)
    policy = torch_policy(net := Recurrent(), "logits")
    odd = refusing_pickling()
    optimizer, state = torch.optim.SGD(net.parameters(), 50), torch.get_rng_state()
    with (
        EpisodeSampler(cartpole, policy, num_workers=1) as pool,
        EpisodeSampler(cartpole, policy, num_workers=0) as own,
    ):
        assert_same_episodes(before := pool.sample(12, 0.1), own.sample(12, 0.1))
        net.head.bias[0].backward()
        optimizer.step()
        assert_same_episodes(after := pool.sample(12), own.sample(12))
        pool.policy = own.policy = torch_policy(odd, "logits")
        for _ in range(2):
            assert_same_episodes(pool.sample(3), own.sample(3))
            for parameter in odd.parameters():
                parameter.data += 1
    assert not all(episode.actions.all() for episode in before)
    assert all(episode.actions.all() for episode in after)
    assert net.hidden is None and torch.equal(torch.get_rng_state(), state)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_modules_that_refuse_pickling():
    net = refusing_pickling()
    with EpisodeSampler(dice(vectors(2), length=1), net, num_workers=0) as sampler:
        for _ in range(2):
            (episode,) = sampler.sample(1)
            assert_same(episode.actions[0], net(torch.tensor(episode.obs[0]).float()).detach().numpy())
            for parameter in net.parameters():
                parameter.data += 1


def test_torch_that_is_first_imported_inside_the_policy_is_seeded(tmp_path):
    source = """
        import sys, shmvec
        from tests.episodes.episode_envs import Dice, assert_same_episodes

        def policy(obs):
            import torch
            return torch.randint(1000, ())

        with shmvec.EpisodeSampler(Dice, policy, num_workers=0) as first:
            assert "torch" not in sys.modules
            with shmvec.EpisodeSampler(Dice, policy, num_workers=0) as second:
                assert_same_episodes(first.sample(2), second.sample(2))
    """
    run_script(source, tmp_path)


@pytest.mark.parametrize(
    ("module", "arguments"),
    [
        (constant(0.2, 0, 0.8), {}),
        (constant(9, 0.2, 0, 0.8), {"columns": slice(1, None)}),
        (constant(0.8, 0, 9, 0.2), {"columns": [3, 1, 0]}),
        (constant(1000, -np.inf, 1000 + np.log(4)), {"outputs": "logits"}),
        (Fixed(0.2, 0, 0.8).bfloat16(), {}),
    ],
)
def test_discrete_actions_have_the_given_chances(module, arguments):
    np.random.seed(0)
    policy = torch_policy(module, **arguments)
    counts = np.bincount([policy(OBS) for _ in range(1000)])
    assert counts[1] == 0 and counts / 1000 == pytest.approx([0.2, 0, 0.8], abs=0.04)
    assert torch_policy(module, **arguments, deterministic=True)(OBS) == 2


def test_gaussian_actions_have_the_given_moments():
    class TwoHeads(nn.Module):
        def forward(self, obs):
            return torch.tensor([[1.0, -2.0]]), torch.tensor([0.5, 0.0])

    np.random.seed(0)
    for module in constant(1, -2, 0.5, 0), TwoHeads():
        actions = np.array([torch_policy(module, "gaussian")(OBS) for _ in range(1000)])
        assert actions.mean(axis=0) == pytest.approx([1, -2], abs=0.05)
        assert actions.std(axis=0) == pytest.approx([0.5, 0], abs=0.05)
        assert_same(torch_policy(module, "gaussian", deterministic=True)(OBS), np.float32([1, -2]))


def test_observations_become_the_tensors_that_the_module_needs():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.eyes = nn.Embedding.from_pretrained(torch.eye(3).double()), nn.Flatten()

        def forward(self, obs):
            assert obs["text"] == "go" and obs["pair"][1].dtype == torch.float64
            return self.words(obs["pair"][0]) * self.eyes(obs["pair"][1]).sum(1)

    assert torch_policy(Mixed())({"text": "go", "pair": (2, np.uint8([[0, 1]])[:, ::-1])}) == 2


def test_an_integer_parameter_does_not_round_the_observation():
    net = nn.Identity()
    net.steps = nn.Parameter(torch.tensor(0), requires_grad=False)
    assert torch_policy(net, "gaussian", deterministic=True)(np.array([0.5, 1])).tolist() == [0.5]


def test_a_bare_module_returns_the_action():
    with EpisodeSampler(dice(vectors(2), length=2), constant(1, 2).bfloat16(), num_workers=0) as sampler:
        assert_same(sampler.sample(1)[0].actions, np.float32([[1, 2], [1, 2]]))


def test_a_vector_fills_the_parameters_in_their_order():
    net = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 2)).eval()
    vector = torch.linspace(-1, 1, 29)
    policy, before = torch_policy(net, "gaussian", deterministic=True), get_weights(net)
    with ParameterEvaluator(dice(vectors(1), length=1), policy=policy, num_workers=0) as evaluator:
        assert evaluator.num_params == 29
        (info,) = evaluator(vector.requires_grad_())[3]
    assert_same(get_weights(net), before)
    nn.utils.vector_to_parameters(vector.detach(), net.parameters())
    assert_same(info["action"], policy(info["context"]))


def test_weights_round_trip_and_a_misfit_changes_nothing():
    source, target = constant(1, 2), constant(0, 0)
    with pytest.raises(ValueError, match="'bias' has shape"):
        set_weights(target, {"weight": np.ones((2, 4)), "bias": np.ones(3)})
    target.register_buffer("count", torch.tensor(0))
    with pytest.raises(ValueError, match="'count' holds float64 values"):
        set_weights(target, get_weights(source) | {"count": 0.5})
    del target.count
    assert not target.bias.any() and not target.weight.any()
    set_weights(torch_policy(target), get_weights(torch_policy(source)))
    assert target.bias.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("module", "arguments", "message"),
    [
        (constant(1, 2), {}, "not probabilities"),
        (constant(-1, 2), {}, "not probabilities"),
        (constant(np.nan, 2), {"outputs": "logits"}, "not finite"),
        (constant(1, 2, 3), {"outputs": "gaussian"}, "not 3 values"),
        (constant(1, -2), {"outputs": "gaussian"}, "negative"),
        (constant(1, 2), {"columns": [2]}, "has 2 outputs"),
        (constant(1, 2), {"columns": slice(5, 9)}, "leaves none"),
        (constant(1, 2), {"columns": 1}, "a slice or a list"),
        (constant(1, 2), {"outputs": "normal"}, "outputs must be"),
        (Dice, {}, "must be a torch.nn.Module"),
    ],
)
def test_bad_modules_and_arguments(module, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        torch_policy(module, **arguments)(OBS)


@functools.cache
def cached_net():
    return torch.nn.Linear(4, 1)


def test_a_network_from_a_cached_function_is_refused():
    with EpisodeSampler(dice(), lambda obs: 0, num_workers=0) as sampler:
        cached_net()
        sampler.policy = lambda obs: int(cached_net().bias > 0)
        with pytest.raises(TypeError, match="cached function cached_net"):
            sampler.sample(1)
        cached_net().requires_grad_(False)
        assert len(sampler.sample(1)) == 1
