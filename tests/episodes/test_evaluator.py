import os
import signal
import time

import gymnasium as gym
import numpy as np
import pytest

from shmvec import ParameterEvaluator, ShmvecError, UsageError
from tests.episodes.episode_envs import FORK, Dice, Flat, FlatWithSetter, Nested, dice, die_once, vectors
from tests.support import assert_same, eventually, is_running

PARAMS = np.random.default_rng(0).normal(size=(11, 3))
ONE_STEP = dice(vectors(), length=1)


def inline(env_fn=ONE_STEP, **options):
    return ParameterEvaluator(env_fn, num_workers=0, **options)


class Echo:
    """A distribution that answers with part of each context, in a buffer that it reuses."""

    def __init__(self, on_sample=lambda: None):
        self.waves, self.on_sample, self.buffer = [], on_sample, np.zeros((9, 3))

    def sample(self, contexts):
        self.waves.append(len(contexts))
        self.on_sample()
        self.buffer[: len(contexts)] = contexts[:, :3]
        return self.buffer[: len(contexts)], contexts


def scale(params, obs):
    return params * obs[:3] * np.random.random()


@pytest.mark.parametrize(("workers", "options"), [(1, FORK), (2, {}), (3, FORK)])
def test_results_do_not_depend_on_the_workers(workers, options):
    def run(evaluator):
        with evaluator:
            results = [evaluator(PARAMS), evaluator.sample_contextual(Echo(), 7)]
            evaluator.policy = scale
            return [*results, evaluator(PARAMS), evaluator.sample_contextual(Echo(), 7)]

    env_fn = dice(vectors())
    assert_same(
        run(ParameterEvaluator(env_fn, num_workers=workers, **options)), run(inline(env_fn, num_envs=5))
    )


def test_each_vector_is_one_step_of_a_fresh_env():
    with inline() as evaluator:
        obs, rewards, dones, infos = evaluator(params := PARAMS.copy())
        assert evaluator.stats()["steps"] == 11
        assert evaluator.num_params == 3
    assert_same(params, PARAMS)
    assert_same(np.array([info["action"] for info in infos]), PARAMS)
    assert_same((rewards, dones), (3 * PARAMS.sum(axis=1), np.ones(11, bool)))
    # The env's own generator gives the reset its first draw, and the step its second.
    assert obs[:, 0].tolist() == [np.random.default_rng(info["seed"]).random(2)[1] for info in infos]
    assert len({info["seed"] for info in infos}) == 11


def test_one_vector_or_none_and_the_count_across_calls():
    with inline() as whole, inline() as parts:
        want = whole(PARAMS[:3])
        for empty in [], np.zeros((0, 3)):
            assert_same(parts(empty), (np.zeros((0, 4)), np.zeros(0), np.zeros(0, bool), []))
        for index in range(3):
            assert_same(parts(PARAMS[index].tolist()), tuple(part[index : index + 1] for part in want))
        assert parts(np.float32(PARAMS).T.copy().T)[3][1]["action"].tolist() == np.float32(PARAMS[1]).tolist()


def test_actions_of_other_shapes_and_steps_that_end_nothing():
    with inline(dice(length=2)) as evaluator:
        assert_same(evaluator([1, 2])[1:3], (np.array([3.0, 6.0]), np.zeros(2, bool)))
        assert evaluator(5)[1].tolist() == [15]
    with inline(dice(gym.spaces.Box(0, 1, (2, 3)))) as evaluator:
        assert evaluator(np.ones((2, 3)))[1].tolist() == [18]


def test_a_slow_vector_holds_up_no_other(tmp_path):
    def on_step(env, action):  # Vector 0 ends only once all others have.
        (tmp_path / str(action[0])).touch()
        while action[0] == 0 and len(list(tmp_path.iterdir())) < 9:
            time.sleep(0.01)

    with ParameterEvaluator(
        dice(vectors(1), on_step=on_step), num_workers=2, step_timeout=30, **FORK
    ) as evaluator:
        assert evaluator(np.arange(9)[:, None])[1].tolist() == list(range(0, 27, 3))


def test_each_env_steps_from_its_own_context():
    with inline(num_envs=4) as evaluator, inline() as plain:
        params, contexts, *outcomes = evaluator.sample_contextual(dist := Echo(), 10)
        assert (dist.waves, evaluator.stats()["steps"]) == ([4, 4, 2], 10)
        assert_same(tuple(outcomes), plain(params)[1:])
    assert_same(contexts, np.array([info["context"] for info in outcomes[2]]))
    assert_same(params, contexts[:, :3])


def test_nested_contexts():
    class Dist:
        def sample(self, contexts):
            return np.ones((len(contexts["text"]), 1)), contexts

    with inline(
        Nested, policy=lambda params, obs: {"move": params[0], "keys": [0, 0]}, num_envs=2
    ) as evaluator:
        _, contexts, rewards, *_ = evaluator.sample_contextual(Dist(), 3)
    assert_same(contexts, {"pair": (np.zeros(3, np.int64), np.zeros((3, 2), np.float32)), "text": ("a",) * 3})
    assert rewards.tolist() == [3, 3, 3]


class Holder:
    def __init__(self):
        self.first, self.rest, self.table = np.zeros((1, 1)), np.zeros(2), np.arange(5)

    def __call__(self, obs):
        return np.concatenate([self.first[0], self.rest])


class Manager(Holder):
    def get_weights(self):
        return [self.first, self.rest]

    def set_weights(self, weights):
        self.first, self.rest = weights


@pytest.mark.parametrize(
    ("policy", "size"), [(lambda params, obs: params, None), (Holder(), 3), (Manager(), 3)]
)
def test_with_a_policy_the_score_is_the_return(policy, size):
    with inline(dice(vectors(), length=9), policy=policy, max_steps=4) as evaluator:
        assert evaluator.num_params == size
        _, rewards, dones, infos = (
            evaluator(params := np.arange(6.0).reshape(2, 3)) if size else evaluator([1, 1, 1])
        )
    if size:
        assert_same(np.array([info["action"] for info in infos]), params)
        assert not policy.rest.any()
    assert rewards.tolist() == ([36, 144] if size else [36])
    assert dones.all() and infos[0]["episode_length"] == 4


def test_common_random_numbers_hold_within_a_call():
    with inline(dice(vectors()), policy=scale, common_random_numbers=True) as evaluator:
        first, second = (evaluator([[1, 1, 1], [1, 1, 1], [2, 2, 2]])[1] for _ in range(2))
    assert first[0] == first[1] == first[2] / 2
    assert second[0] == second[1] != first[0]


def test_a_restart_changes_no_result(tmp_path):
    def kill():
        if len(dist.waves) == 2:
            os.kill(pid := evaluator.worker_pids[0], signal.SIGKILL)
            assert eventually(lambda: not is_running(pid))

    env_fn, dist = dice(vectors(), length=1, on_step=die_once(tmp_path / "once")), Echo(kill)
    with (
        ParameterEvaluator(env_fn, num_workers=2, num_envs=4, max_restarts=2, **FORK) as evaluator,
        inline() as calm,
    ):
        assert_same(evaluator(PARAMS), calm(PARAMS))
        assert_same(evaluator.sample_contextual(dist, 9), calm.sample_contextual(Echo(), 9))
        assert evaluator.stats()["restarts"] == 2


def test_a_context_that_a_restart_cannot_bring_back_is_an_error(tmp_path):
    class Unseeded(Dice):
        def reset(self, *, seed=None, options=None):
            return super().reset()

    once = die_once(tmp_path / "once")
    evaluator = ParameterEvaluator(
        lambda: Unseeded(vectors(), on_step=once), num_workers=1, max_restarts=1, **FORK
    )
    with evaluator, pytest.raises(ShmvecError, match="lost this vector's context"):
        evaluator.sample_contextual(Echo(), 1)


def test_an_interrupt_or_an_error_costs_nothing():
    def on_step(env, action):
        if action[0] == 7:
            raise KeyError("seven")

    env_fn = dice(vectors(), length=1, on_step=on_step)
    with ParameterEvaluator(env_fn, num_workers=2, **FORK) as evaluator, inline() as calm:
        with pytest.raises(KeyboardInterrupt):
            evaluator.sample_contextual(Echo(lambda: signal.raise_signal(signal.SIGINT)), 3)
        with pytest.raises(KeyError) as caught:
            evaluator([[0, 0, 0], [7, 0, 0]])
        assert "In the evaluation of vector 1." in caught.value.__notes__
        assert_same(evaluator.sample_contextual(Echo(), 3), calm.sample_contextual(Echo(), 3))


@pytest.mark.parametrize(
    ("params", "error", "message"),
    [
        (np.zeros((2, 4)), ValueError, r"shape \(2, 4\), but the env's action has shape \(3,\)"),
        (np.zeros((1, 2, 3)), ValueError, "one in each row"),
        (1.0, ValueError, "one in each row"),
        ([[1, 2, 3], [1]], ValueError, "ragged"),
        (["a", "b", "c"], TypeError, "real numbers"),
        (None, TypeError, "real numbers"),
    ],
)
def test_bad_params(params, error, message):
    with inline() as evaluator:
        with pytest.raises(error, match=message):
            evaluator(params)
        assert evaluator.stats()["steps"] == 0


@pytest.mark.parametrize(
    ("answer", "error", "message"),
    [
        (lambda contexts: contexts[:, :3], TypeError, r"must return \(params, contexts\)"),
        (lambda contexts: (contexts[:1, :3], contexts), ValueError, "got 2 contexts, but returned 1 vectors"),
        (lambda contexts: (contexts[:, :3], None), ValueError, "and 0 contexts"),
        (lambda contexts: (contexts, contexts), ValueError, "the params from dist.sample has shape"),
        (None, TypeError, "must have a method sample"),
    ],
)
def test_bad_distributions(answer, error, message):
    dist = Echo()
    dist.sample = answer
    with inline(num_envs=2) as evaluator, pytest.raises(error, match=message):
        evaluator.sample_contextual(dist, 2)


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"lambda: gymnasium\.make"):
        inline(Dice())
    with pytest.raises(ValueError, match="max_steps needs a policy"):
        inline(max_steps=3)
    with pytest.raises(ValueError, match="num_envs must be"):
        inline(num_envs=0)
    with pytest.raises(TypeError, match=r"no weights.*policy\(params, obs\)"):
        inline(policy=lambda obs: 0)
    with inline(policy=Holder()) as evaluator, pytest.raises(ValueError, match=r"weights make shape \(3,\)"):
        evaluator(np.zeros(4))
    with inline(Nested) as evaluator, pytest.raises(UsageError, match="pass policy="):
        evaluator(np.zeros(4))


@pytest.mark.parametrize(("kind", "workers"), [(Flat, 0), (FlatWithSetter, 0), (FlatWithSetter, 1)])
def test_a_vector_reaches_the_views_of_a_flat_array(kind, workers):
    with ParameterEvaluator(ONE_STEP, policy=kind(), num_workers=workers) as evaluator:
        assert evaluator.num_params == 3
        assert_same(np.array([info["action"] for info in evaluator(PARAMS)[3]]), PARAMS[:, [0, 2, 1]])
        assert not evaluator.policy.flat.any()


def test_a_distribution_may_call_its_evaluator():
    with inline() as evaluator:
        _, contexts, _, _, infos = evaluator.sample_contextual(Echo(lambda: evaluator(PARAMS)), 3)
    assert_same(np.array([info["context"] for info in infos]), contexts)
