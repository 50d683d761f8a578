"""Policies that hold JAX arrays, pytrees and jitted functions.

Each test is a script: once JAX has started its threads, the other tests could no longer fork safely.
"""

import textwrap

from tests.support import run_script

PRELUDE = """
import collections, dataclasses, functools, types, warnings
import jax, jax.numpy as jnp, numpy as np, shmvec
from tests.episodes.episode_envs import dice
from tests.workerset.parts import counter

warnings.simplefilter("error")
Pair = collections.namedtuple("Pair", "w b")

@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    layers: object
"""


def run(source, folder):
    return run_script(PRELUDE + textwrap.dedent(source), folder).splitlines()


def test_a_sync_carries_every_leaf_of_a_pytree_and_leaves_random_keys(tmp_path):
    source = """
        class Policy:
            def __init__(self, *spaces):
                pair = Pair(jnp.zeros(2), jnp.zeros((), jnp.bfloat16))
                self.params = self.target = State({"one": pair, "more": [(jnp.zeros(1, jnp.int32),)]})
                self.bound = functools.partial(jnp.add, jnp.zeros(()))
                self.keys = jax.random.key(0), jax.random.PRNGKey(0)

            def __call__(self, obs):
                return np.zeros(len(obs), int)

        def show(policy, _):
            leaves = jax.tree.leaves([policy.params, policy.target, policy.bound.args])
            assert all(isinstance(leaf, jax.Array) for leaf in leaves)
            assert policy.params.layers["one"].b.dtype == jnp.bfloat16
            return [int(leaf.sum()) for leaf in leaves], int(policy.keys[1][1])

        warnings.filterwarnings("ignore", ".* is a JAX random key")
        with shmvec.WorkerSet(counter, {"built": Policy, "ready": Policy()}, num_workers=1,
                              policy_mapping_fn=lambda _: "built") as workers:
            for round in range(3):
                for policy in workers.local_worker().policies.values():
                    if round == 1:
                        policy.target = policy.params
                    else:
                        policy.params = jax.tree.map(lambda leaf: leaf + 1, policy.params)
                    policy.bound = functools.partial(jnp.add, jnp.full((), 5.0))
                    policy.keys = jax.random.key(9), jax.random.PRNGKey(9)
                workers.sync_weights()
                *_, built, ready = workers.foreach_policy(show)
                assert built == ready
                print(*built)
    """
    assert run(source, tmp_path) == [
        "[1, 2, 1, 0, 0, 0, 5] 0", "[1, 2, 1, 1, 2, 1, 5] 0", "[2, 4, 2, 1, 2, 1, 5] 0",
    ]  # fmt: skip


def test_each_class_warns_once_of_each_random_key(tmp_path):
    source = """
        KEY = jax.random.PRNGKey(0)

        class Policy:
            def __init__(self):
                self.state, self.w = State({"key": jax.random.key(0)}), np.zeros(1)

            def __call__(self, obs):
                return 0 * int(KEY[0])

        for make, use in [
            (lambda: shmvec.WorkerSet(counter, Policy(), num_workers=1), lambda each: each.sync_weights()),
            (lambda: shmvec.EpisodeSampler(dice(), Policy(), num_workers=0), lambda each: each.sample(1)),
            (lambda: shmvec.ParameterEvaluator(dice(), policy=Policy(), num_workers=0), lambda one: one([0])),
        ]:
            with warnings.catch_warnings(record=True, action="always") as caught, make() as each:
                use(each), use(each)
            print([str(warning.message).partition(" is a JAX random key")[0] for warning in caught])
    """
    assert run(source, tmp_path) == ["""["in the policy, 'state.layers.key', 'KEY'"]"""] * 3


def test_a_jitted_function_is_traced_again_only_when_its_constants_change(tmp_path):
    source = """
        def make(params, offset):
            def act(obs):
                print("traced", flush=True)
                return jnp.full(len(obs), params["w"][0] + offset)
            return jax.jit(act)

        class Policy:
            def __call__(self, obs):
                return self.act(obs)

        policy = Policy()
        policy.act = make({"w": jnp.array([1])}, 0)
        with shmvec.WorkerSet(counter, policy, num_workers=1, fragment_length=1) as workers:
            for weight, offset in (1, 0), (2, 0), (2, 0), (2, 10):
                policy.act = make({"w": jnp.array([weight])}, offset)
                workers.sync_weights()
                print(workers.sample()[0].actions[0])
    """
    assert run(source, tmp_path) == ["traced", "1", "traced", "2", "2", "traced", "12"]


def test_the_sampler_and_the_evaluator_follow_jax_weights(tmp_path):
    source = """
        params = State(jnp.ones(1))

        @jax.jit
        def closed(obs):
            return jax.tree.leaves(params)[0][0].astype(int)

        class Bound:
            def __init__(self):
                self.act = jax.jit(self._act)

            def _act(self, obs):
                print("traced", flush=True)
                return params.layers[0].astype(int)

            def __call__(self, obs):
                return self.act(obs)

        env = dice(length=1)
        for workers in 0, 1:
            with shmvec.EpisodeSampler(env, closed, num_workers=workers) as sampler:
                for sampler.policy, weight in (closed, 2.0), (closed, 3.0), (Bound(), 4.0):
                    params = State(jnp.full(1, weight))
                    print([int(episode.actions[0]) for episode in sampler.sample(3)])
            with shmvec.ParameterEvaluator(env, policy=closed, num_workers=workers) as evaluator:
                print([int(info["action"]) for info in evaluator([[7], [4], [8]])[3]], closed(np.zeros(4)))
    """
    assert run(source, tmp_path) == ["[2, 2, 2]", "[3, 3, 3]", "traced", "[4, 4, 4]", "[7, 4, 8] 4"] * 2
