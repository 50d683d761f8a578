import collections
import functools
import itertools

import numpy as np
import pytest
import torch

from shmvec import torch_policy
from shmvec.policy.watch import Watch


class Policy:
    def __init__(self):
        self.count, self.left, self.right, self.seen = 0, [1], [], set()
        self.table, self.weights = {"a": ([],)}, np.zeros(4)
        self.net = torch.nn.BatchNorm1d(2)
        self.act = functools.partial(torch_policy(self.net, "logits", columns=slice(2)))


@pytest.mark.parametrize(
    "change",
    [
        lambda p: setattr(p, "count", False),
        lambda p: setattr(p, "new", None),
        lambda p: p.right.append(p.left.pop()),
        lambda p: p.seen.add(0),
        lambda p: p.table.update(b=p.table.pop("a")),
        lambda p: p.table["a"][0].append(0),
        lambda p: np.negative(p.weights, out=p.weights),
        lambda p: p.net(torch.ones(2, 2)),
        lambda p: p.net.weight.data.mul_(2),
        lambda p: p.net.weight.sum().backward(),
        lambda p: setattr(p.net.weight, "data", torch.zeros(2)),
        lambda p: p.net.eval(),
    ],
)
def test_any_change_is_seen(change):
    watch = Watch([policy := Policy()], ())
    assert watch.unchanged()
    change(policy)
    assert not watch.unchanged()


class Slotted:
    __slots__ = "__dict__", "count"


@pytest.mark.parametrize(
    "part",
    [
        collections.deque(),
        itertools.count(),
        np.random.default_rng(0),
        np.array([None]),
        Slotted(),
        lambda: None,
        bytearray(1),
    ],
    ids=lambda part: type(part).__name__,
)
def test_state_that_cannot_be_seen_never_counts_as_unchanged(part):
    assert not Watch([{"part": part}], ()).unchanged()
