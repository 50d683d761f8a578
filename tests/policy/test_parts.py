"""What the walk over a policy finds: plain values, weights and generators."""

import collections
import dataclasses
import pickle

import numpy as np
import torch

from shmvec.policy.pickling import pack_with_policies
from shmvec.policy.scalar_state import read_scalars, write_scalars
from shmvec.policy.weights import find_weights
from shmvec.workerset.streams import reseed_built, reseed_copy


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    held: object


def test_plain_values_in_slots_and_under_any_plain_key_reach_a_copy():
    def make(number):
        return [Slotted(number), {(0, "left"): number, 0.5: number}, collections.UserDict(own=number)]

    write_scalars(other := make(1.0), pickle.loads(pickle.dumps(read_scalars(make(2.0)))))
    assert other == [*make(2.0)[:2], {"own": 1.0}]  # A library's object is left alone.


def test_generators_are_reseeded_wherever_a_built_policy_holds_them():
    def draws(seed):
        one, two, three = (np.random.default_rng(0) for _ in range(3))
        reseed_built([Slotted(one), collections.deque([two]), collections.UserList([three])], seed)
        return [one.random(), two.random(), three.random()]

    assert draws(1) == draws(1) and len({*draws(1), *draws(2)}) == 6


def test_weights_have_dotted_names_in_order_however_deep_they_lie():
    policy = {"b": Slotted([1, np.zeros(1)]), "a": torch.nn.Linear(1, 1), "b.held.1": np.zeros(1)}
    assert list(find_weights(policy)) == ["b.held.1", "a.weight", "a.bias", "b.held.1'"]
    for _ in range(2000):
        policy = [policy]
    assert len(find_weights(policy)) == 4


def test_a_parametrized_module_can_go_to_a_remote_worker():
    net = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2))
    reseed_copy(other := pickle.loads(pack_with_policies(net, net)), 0)
    assert torch.equal(other(torch.ones(2)), net(torch.ones(2)))
