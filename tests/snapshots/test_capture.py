"""Each kind of env goes on from a saved state as if nothing had happened."""

import ale_py
import gymnasium
import minigrid.wrappers
import mujoco
import numpy as np
import pytest
from gymnasium import wrappers
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from mpe2 import simple_spread_v4, simple_world_comm_v3
from stable_baselines3.common.atari_wrappers import AtariWrapper
from stable_baselines3.common.monitor import Monitor

import shmvec
from shmvec.envs import snapshots
from shmvec.envs.adapters import adapt
from shmvec.envs.embodied import as_embodied
from shmvec.envs.multi_agent import JointEnv
from tests.snapshots.captured import check_goes_on, load, plain, play

gymnasium.register_envs(ale_py)


def make(env_id, **settings):
    return lambda: gymnasium.make(env_id, **{"max_episode_steps": 25} | settings)


def as_for_ppo(env):
    env = wrappers.ClipAction(wrappers.RecordEpisodeStatistics(wrappers.FlattenObservation(env)))
    env = wrappers.TransformObservation(wrappers.NormalizeObservation(env), lambda x: np.clip(x, -9, 9), None)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda x: np.clip(x, -9, 9))


def walker():
    from dm_control import suite

    return adapt(suite.load("walker", "walk", {"time_limit": 0.6}))


class Randomised(gymnasium.Wrapper):
    """Changes the model at each reset, and reads contacts and views of the simulator before each step."""

    def __init__(self, env):
        super().__init__(env)
        model, data = env.unwrapped.model, env.unwrapped.data
        self.masses, self.gravity, self.options = model.body_mass[1:], model.opt.gravity, model.opt
        self.data, self.height, self.torso = data, data.qpos[1:2], data.body("torso")

    def reset(self, **keywords):
        result = self.env.reset(**keywords)
        self.masses *= self.np_random.uniform(0.8, 1.2, len(self.masses))
        self.gravity[2], self.options.timestep = self.np_random.uniform((-12, 0.001), (-8, 0.003))
        return result

    def step(self, action):
        seen = [self.height.copy(), self.torso.xpos.copy(), self.data.contact.pos, self.data.efc_force.copy()]
        *result, info = self.env.step(action)
        return *result, info | {"seen": seen}


ENVS = {
    **{name: make(name) for name in ("CartPole-v1", "Acrobot-v1", "MountainCarContinuous-v0")},
    **{name: make(name) for name in ("FrozenLake-v1", "Blackjack-v1", "Taxi-v4", "CliffWalking-v1")},
    **{name: make(name) for name in ("HalfCheetah-v5", "Ant-v5", "Humanoid-v5", "Reacher-v5")},
    "wrapped Pendulum": lambda: as_for_ppo(make("Pendulum-v1")()),
    "wrapped Hopper": lambda: as_for_ppo(make("Hopper-v5")()),
    "randomised Hopper": lambda: Randomised(make("Hopper-v5")()),
    "dm_control": walker,
    "MiniGrid": lambda: minigrid.wrappers.ImgObsWrapper(make("MiniGrid-Dynamic-Obstacles-6x6-v0")()),
    "MiniGrid with a mission": lambda: minigrid.wrappers.ActionBonus(make("MiniGrid-Fetch-5x5-N2-v0")()),
    "mpe2": lambda: JointEnv(simple_spread_v4.parallel_env()),
    "mpe2 with talk": lambda: JointEnv(simple_world_comm_v3.parallel_env(continuous_actions=True)),
    "compiled": lambda: wrappers.FrameStackObservation(shmvec.CompiledEnv.builtin("shmvec/CartPole-v1")(), 3),
    "batched": lambda: gymnasium.make_vec("CartPole-v1", 3, "vector_entry_point"),
}


@pytest.mark.parametrize("name", ENVS)
@settings(max_examples=3, phases=[Phase.generate])
@given(before=st.integers(0, 40), seed=st.integers(0, 99), fast=st.tuples(st.booleans(), st.booleans()))
def test_an_env_goes_on_in_another_that_was_never_reset(name, before, seed, fast):
    check_goes_on(ENVS[name](), ENVS[name](), before, 30, seed, fast)


def test_an_embodied_env_goes_on():
    def run(env):
        return [plain(env.step({"action": 1, "reset": False, "shmvec/irregular": None})) for _ in range(30)]

    source, target = (as_embodied(make("CartPole-v1")()) for _ in range(2))
    run(source)
    assert run(load(target, snapshots.save(source))) == run(source)


def preprocessed(game):
    env = wrappers.AtariPreprocessing(gymnasium.make(f"ALE/{game}-v5", frameskip=1), noop_max=5)
    return wrappers.FrameStackObservation(env, 2)


GAMES = {
    "Pong": make("ALE/Pong-v5"),
    "continuous Breakout": make("ALE/Breakout-v5", continuous=True, frameskip=(1, 3)),
    "Qbert": make("ALE/Qbert-v5", frameskip=1),  # It has half-drawn frames after a reset.
    "preprocessed": lambda: preprocessed("Seaquest"),
    "SB3": lambda: AtariWrapper(Monitor(gymnasium.make("ALE/Breakout-v5", frameskip=1)), noop_max=5),
}


@pytest.mark.parametrize("name", GAMES)
def test_atari_goes_on_from_every_step_with_sticky_actions(name):
    source, target = GAMES[name](), GAMES[name]()
    source.reset(seed=0)
    for seed in range(40):
        state = snapshots.save(source)
        load(target, state)
        assert (target.unwrapped.ale.getScreenRGB() == source.unwrapped.ale.getScreenRGB()).all()
        assert play(target, 2, seed) == play(source, 2, seed)
        play(target, 1, seed + 1)  # So that it has another last action.


def test_saving_does_not_change_the_course_of_an_env():
    saved, left_alone = ENVS["wrapped Hopper"](), ENVS["wrapped Hopper"]()
    saved.reset(seed=0)
    left_alone.reset(seed=0)
    for seed in range(5):
        snapshots.save(saved)
        assert play(saved, 8, seed) == play(left_alone, 8, seed)


def test_a_model_is_restored_whole_and_in_place():
    source, target = (gymnasium.make("Hopper-v5").unwrapped for _ in range(2))
    source.model.geom_friction[:] = 0.3
    source.model.vis.map.znear, source.model.stat.extent, source.model.opt.iterations = 0.5, 7, 3
    mujoco.mj_setConst(source.model, source.data)
    model, data, renderer = target.model, target.data, target.mujoco_renderer
    load(target, snapshots.save(source))
    assert (target.model, target.data, target.mujoco_renderer) == (model, data, renderer)
    assert model.__getstate__() == source.model.__getstate__()


@pytest.mark.parametrize("name", ["CartPole-v1", "FrozenLake-v1", "Blackjack-v1", "MiniGrid-Empty-5x5-v0"])
def test_an_env_renders_the_same_whether_or_not_it_had_rendered_before(name):
    source, drawn, fresh = (gymnasium.make(name, render_mode="rgb_array") for _ in range(3))
    for seed, env in enumerate((source, drawn)):
        env.reset(seed=seed)
        env.render()
    state = snapshots.save(source)
    assert plain(load(drawn, state).render()) == plain(load(fresh, state).render()) == plain(source.render())


@pytest.mark.parametrize(
    ("source", "target", "cause"),
    [
        (make("CartPole-v1"), make("Acrobot-v1"), "layers"),
        (make("CartPole-v1"), lambda: Monitor(make("CartPole-v1")()), "layers"),
        (make("MiniGrid-Empty-5x5-v0"), make("MiniGrid-Empty-8x8-v0"), "id MiniGrid-Empty-5x5-v0"),
        (make("FrozenLake-v1"), make("FrozenLake-v1", map_name="8x8"), "observation space"),
        (make("ALE/Pong-v5"), make("ALE/Pong-v5", game="qbert"), "game"),
        (
            make("ALE/Pong-v5"),
            make("ALE/Pong-v5", repeat_action_probability=0.0),
            "repeat_action_probability",
        ),
        (make("HalfCheetah-v5"), make("HalfCheetah-v5", xml_file="walker2d_v5.xml"), "another MuJoCo model"),
    ],
)
def test_the_state_of_another_env_is_refused(source, target, cause):
    with pytest.raises(shmvec.UsageError, match=cause):
        snapshots.loader(target(), snapshots.save(source()))


@pytest.mark.parametrize(
    ("factory", "fault"),
    [
        (make("LunarLander-v3"), r"LunarLander\.world is a b2World.*state_dict\(\)"),
        (make("ALE/Pong-v5", sound_obs=True), r"AtariEnv\.ale .*sound"),
        (make("ALE/MiniatureGolf-v5"), r"AtariEnv\.ale .*Miniature Golf"),
        (make("ALE/Pitfall2-v5"), r"AtariEnv\.ale .*Pitfall II"),
    ],
)
def test_a_simulator_that_cannot_be_restored_is_refused(factory, fault):
    with pytest.raises(snapshots.CannotSave, match=fault):
        snapshots.save(factory())


def test_the_libraries_include_the_simulator():
    versions = {module.__name__: module.__version__ for module in (gymnasium, mujoco, np)}
    assert snapshots.libraries(gymnasium.make("Hopper-v5")) == versions
