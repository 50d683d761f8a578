"""Whatever a policy holds either reaches the workers, or is named in a warning or an error."""

import argparse
import dataclasses
import functools
import os
import sys
import threading
import types
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

from shmvec import EpisodeSampler, WorkerSet
from tests.episodes.episode_envs import assert_same_episodes, dice
from tests.support import ROOT, run_script
from tests.workerset.parts import Flat, alone, counter

SOURCE = """
import numpy as np

generator, steps = np.random.default_rng(0), []

def policy(obs):
    steps.append(obs)
    return int(generator.integers(100)) + len(steps)

class Policy:
    scale = 1

    def __init__(self):
        self.value = np.zeros(1, int)

    def __call__(self, obs):
        return np.full(len(obs), self.scale * self.value[0])
"""


def frozen(*values):
    return np.frombuffer(np.array(values).tobytes(), int)


class Holder:
    def __init__(self, **values):
        vars(self).update(values)

    def __call__(self, obs):
        return np.zeros(len(obs), int)


def actions(sampler):
    return [episode.actions.tolist() for episode in sampler.sample(2)]


@pytest.mark.parametrize("scope", [{}, {"__name__": "generated"}], ids=str)
def test_episodes_of_a_policy_from_exec_do_not_depend_on_the_split(scope):
    exec(SOURCE, scope := dict(scope))
    with (
        EpisodeSampler(dice(), scope["policy"], num_workers=1) as split,
        EpisodeSampler(dice(), scope["policy"], num_workers=0) as whole,
    ):
        assert_same_episodes(split.sample(2) + split.sample(2), whole.sample(4))
    assert scope["steps"] == []


def test_a_sync_carries_a_class_from_exec():
    exec(SOURCE, scope := {})
    with WorkerSet(counter, policy := scope["Policy"](), num_workers=1, fragment_length=1) as workers:
        policy.value[0], type(policy).scale = 3, 2
        workers.sync_weights()
        assert workers.sample()[0].actions.tolist() == [6]


def test_a_policy_may_make_a_dataclass_with_a_default_factory():
    @dataclasses.dataclass
    class Plan:
        moves: list = dataclasses.field(default_factory=lambda: [5])

    with EpisodeSampler(dice(length=1), lambda obs: Plan().moves[0], num_workers=0) as sampler:
        assert actions(sampler) == [[5], [5]]


def test_torch_on_pythonpath_is_a_library(tmp_path):
    source = """
        import torch, shmvec
        from tests.episodes.episode_envs import dice

        policy = shmvec.torch_policy(torch.nn.Linear(4, 2), "logits")
        with shmvec.EpisodeSampler(dice(length=3), policy, num_workers=0) as sampler:
            print(len(sampler.sample(1)[0]))
    """
    path = os.pathsep.join([str(ROOT), str(Path(torch.__file__).parents[1])])
    # Outside the virtual environment, its folder of packages is an ordinary folder.
    base = os.path.realpath(sys.executable)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "executable", base)
        assert run_script(source, tmp_path, env=os.environ | {"PYTHONPATH": path}) == "3\n"


def test_globals_of_an_installed_project_are_carried_even_through_getattr(tmp_path):
    record = tmp_path / "site" / "project-1.dist-info"
    record.mkdir(parents=True)
    (record / "RECORD").write_text("project.py,,\n")
    (record / "direct_url.json").write_text('{"url": "file:///project", "dir_info": {}}')
    (tmp_path / "site" / "project.py").write_text("GAIN = BIAS = 0\ndef policy(obs):\n    return GAIN\n")
    source = """
        import project, shmvec
        from tests.episodes.episode_envs import dice

        policy = lambda obs: project.policy(obs) + getattr(project, "BIAS")
        with shmvec.EpisodeSampler(dice(length=1), policy, num_workers=1) as sampler:
            project.GAIN, project.BIAS = 10, 2
            print(sampler.sample(1)[0].actions)
    """
    path = os.pathsep.join([str(ROOT), str(tmp_path / "site")])
    assert run_script(source, tmp_path, env=os.environ | {"PYTHONPATH": path}) == "[12]\n"


def test_compiled_functions_and_modules_follow_training():
    nets = [torch.nn.Linear(4, 1).requires_grad_(False) for _ in range(3)]
    first = nets[0]
    compiled = [
        torch.compile(each, backend="eager") for each in (lambda x: first(x), nets[1].forward, nets[2])
    ]

    def one(obs):
        return int(sum(each(torch.zeros(4)) for each in compiled))

    def train(scale):
        for index, net in enumerate(nets):
            net.bias.fill_(scale * 10**index)

    with (
        EpisodeSampler(dice(length=1), one, num_workers=0) as sampler,
        WorkerSet(counter, lambda obs: [one(obs)], num_workers=1, fragment_length=1) as workers,
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", "in the policy")
        for scale in 1, 2:
            train(scale)
            assert one(None) == 111 * scale
            workers.sync_weights()
            assert actions(sampler) == [[111 * scale]] * 2
            assert workers.sample()[0].actions.tolist() == [111 * scale]


def test_a_sync_carries_read_only_arrays_and_keeps_views():
    def read(policy, _):
        arrays = policy.w, policy.twin, policy.nest[0]["w"], policy.proxy["w"], policy.view
        assert not any(array.flags.writeable for array in arrays)
        return [array.item() for array in arrays], np.shares_memory(policy.view, policy.flat)

    def build(observation_space, action_space):
        w, flat = frozen(0), np.zeros(2, int)
        (view := flat[1:]).flags.writeable = False
        proxy = types.MappingProxyType({"w": w})
        return Holder(w=w, twin=w, nest=({"w": w},), proxy=proxy, view=view, flat=flat)

    with WorkerSet(counter, build, num_workers=1) as workers:
        local = workers.local_worker().get_policy()
        local.w, local.nest, local.flat[1] = frozen(1), ({"w": frozen(2)},), 4
        local.proxy = types.MappingProxyType({"w": frozen(3)})
        workers.sync_weights()
        assert workers.foreach_policy(read) == [([1, 0, 2, 3, 4], True)] * 2


def test_weights_saved_without_read_only_arrays_still_load():
    with alone(policies=Holder(w=np.zeros(1, int), one=frozen(1), two=frozen(2))) as workers:
        local = workers.local_worker()
        local.set_weights({"default": {"w": [5]}})
        with pytest.raises(ValueError, match=r"missing \['two'\]"):
            local.set_weights({"default": {"w": [6], "one": [6]}})
        assert local.get_weights() == {"default": {"w": 5, "one": 1, "two": 2}}


@functools.cache
def table():
    return np.zeros(1, int)


def test_a_sync_warns_once_of_each_changed_value_that_it_cannot_carry(capfd):
    net = torch.nn.Linear(1, 1)
    net.register_buffer("mask", torch.zeros(1), persistent=False)
    policy = Holder(gains=[0.0, np.nan], args=argparse.Namespace(rate=0.0), net=net, table=table, rate=0.0)
    changes = {
        "'gains'": lambda: policy.gains.insert(0, 1.0),
        "'args.rate'": lambda: setattr(policy.args, "rate", policy.args.rate + 1),
        r"'net\._buffers\.mask'": lambda: net.mask.add_(1),
        r"'table\.table\(\)\[0\]'": lambda: table().__iadd__(1),
    }
    table()
    with WorkerSet(counter, policy, num_workers=1) as workers, warnings.catch_warnings():
        warnings.simplefilter("error")
        for name, change in changes.items():
            change()
            with pytest.warns(RuntimeWarning, match=f"in the policy, {name} has changed"):
                workers.sync_weights()
            change()
            policy.rate += 1
            net.bias.data += 1
            workers.sync_weights()
        policy.added = 0.5
        workers.sync_weights()
    assert "'added' is not synced, as a worker's copy lacks it" in capfd.readouterr().err


def test_a_sync_warns_of_a_function_a_set_or_a_key_that_has_changed():
    policy = Holder(squash=np.tanh, act=lambda x: x, noise=None, banned={1}, bonus={"a": 1.0}, code=b"a")
    policy.bound, policy.chances = functools.partial(max, 1), None
    changes = {
        "squash": np.sin,
        "act": lambda x: -x,
        "noise": Holder(),
        "banned": {2},
        "bonus": {},
        "code": b"",
    }
    with WorkerSet(counter, policy, num_workers=1) as workers, warnings.catch_warnings():
        warnings.simplefilter("error")
        policy.chances = torch.distributions.ExpTransform()  # As a forward pass may leave behind.
        for name, value in (changes | {"bound": functools.partial(max, 2)}).items():
            setattr(policy, name, value)
            with pytest.warns(RuntimeWarning, match=rf"in the policy, '{name}(\.args)?' has changed"):
                workers.sync_weights()


def test_a_small_view_of_a_large_vector_follows_it():
    (policy := Flat()).vector = np.zeros(100_000, np.int64)
    policy.layer = policy.vector[1:3]
    with WorkerSet(counter, policy, num_workers=1, fragment_length=1) as workers:
        policy.vector += 7
        workers.sync_weights()
        assert workers.sample()[0].actions.tolist() == [7]


def test_a_global_that_a_policy_only_writes_is_no_weight():
    exec("last = None\ndef policy(obs):\n    global last\n    last = obs\n    return [0]", scope := {})
    with WorkerSet(counter, scope["policy"], num_workers=1) as workers:
        scope["policy"](np.zeros(4))
        workers.sync_weights()
        assert workers.local_worker().get_weights() == {"default": {}}


SETTINGS = Holder(lock=threading.Lock(), rate=1)
LOCK = threading.Lock()


def reads_settings(obs):
    return SETTINGS.rate


def reads_table(obs):
    with LOCK:
        return table()[0]


def test_a_snapshot_warns_of_what_it_leaves_behind():
    table()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with EpisodeSampler(dice(length=1), reads_table, num_workers=0) as sampler:
            sampler.sample(1)
            table()[0] += 1
            with pytest.warns(RuntimeWarning, match=r"'table\(\)\[0\]' has changed"):
                sampler.sample(1)
            sampler.policy = reads_settings
            with pytest.warns(RuntimeWarning, match="'SETTINGS' cannot be pickled"):
                assert actions(sampler) == [[1], [1]]


def test_an_evaluation_that_imports_torch_runs_once(tmp_path):
    source = """
        import random, numpy as np, shmvec
        from tests.episodes.episode_envs import dice, vectors

        def on_step(env, action):
            import torch
            print(torch.rand(()).item(), np.random.rand(), random.random(), type(torch.__loader__).__name__)

        for _ in range(2):
            with shmvec.ParameterEvaluator(dice(vectors(1), on_step=on_step), num_workers=0) as evaluator:
                evaluator([0.0])
        assert not [each for each in sys.meta_path if "shmvec" in type(each).__module__]
    """
    first, second = run_script(source, tmp_path).splitlines()
    assert first == second and first.endswith("SourceFileLoader")


def test_importing_a_new_policys_library_is_no_hung_step(tmp_path):
    record = tmp_path / "slow-1.dist-info"
    record.mkdir()
    (record / "RECORD").write_text("slow.py,,\n")
    (tmp_path / "slow.py").write_text("import time\ntime.sleep(1.5)\ndef policy(obs):\n    return 2\n")
    source = """
        import shmvec
        from tests.episodes.episode_envs import dice

        with shmvec.EpisodeSampler(dice(length=1), lambda obs: 1, num_workers=1, step_timeout=0.7) as sampler:
            from slow import policy
            sampler.policy = policy
            print(sampler.sample(1)[0].actions)
    """
    assert run_script(source, tmp_path) == "[2]\n"
