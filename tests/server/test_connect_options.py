"""The keywords of `connect`."""

import inspect

import pytest

import shmvec
from shmvec.server.connect import OtherClassOptions


@pytest.mark.parametrize(
    "name", ["ShmVectorEnv", "Pool", "PlainVecEnv", "RolloutCollector", "MultiAgentVecEnv"]
)
def test_each_keyword_of_a_class_is_typed(name):
    keywords = set(inspect.signature(getattr(shmvec, name)).parameters) - {
        "env_fns",
        "options",
        "max_concurrency",
    }
    assert keywords <= OtherClassOptions.__optional_keys__


def test_context_is_refused_only_where_it_is_a_start_method(walk):
    with pytest.raises(shmvec.UsageError, match="context cannot be chosen"):
        shmvec.connect("walk", context="fork")
    with shmvec.connect("walk", shmvec.RolloutCollector, 3, context=True) as collector:
        assert collector.collect(lambda obs, context: [0] * 4).rewards.shape == (3, 4)
