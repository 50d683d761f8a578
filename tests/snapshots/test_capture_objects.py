"""What an env written in Python may hold: each thing is restored exactly, left alone, or refused."""

import argparse
import collections
import dataclasses
import enum
import logging
import multiprocessing
import random
import socket
import subprocess
import sys
import threading
import time
import types
import weakref

import gymnasium
import numpy as np
import pygame
import pytest
from gymnasium import wrappers
from hypothesis import given
from hypothesis import strategies as st

import shmvec
from shmvec.envs import snapshots
from shmvec.envs.accelerate import accelerate
from tests.snapshots.captured import Walk, check_goes_on, holding, load, play


def copied(env, target=None):
    return load(target or Walk(), snapshots.save(env))


def test_layers_stay_and_attributes_that_the_saved_layer_lacked_go():
    source, target = (wrappers.TimeLimit(Walk(), 9) for _ in range(2))
    source.env.outer, core = source, target.env
    core.extra = 1
    restore = snapshots.loader(target, snapshots.save(source))
    assert vars(core).keys() == {"draw", "extra"}
    restore()
    assert target.env is core and core.outer is target and not hasattr(core, "extra")


def test_envs_that_take_one_state_share_nothing():
    state = snapshots.save(holding(grid=np.zeros(3), items=[[]], rng=np.random.default_rng(0)))
    first, second = load(Walk(), state), load(Walk(), state)
    first.grid += 1
    first.items[0].append(1)
    assert first.rng.random() == second.rng.random() and not second.grid.any() and second.items == [[]]


def test_variables_of_closures_are_state_and_stay_shared():
    def factory():
        total, rng = 0.0, np.random.default_rng()

        def add(reward):
            nonlocal total
            total += rng.random()
            return reward

        env = Walk(draw=lambda env: total + rng.random())
        return wrappers.TransformReward(wrappers.TransformReward(env, add), lambda _: env.np_random.random())

    check_goes_on(factory(), factory())


def test_variables_that_a_local_class_has_captured_are_state():
    def factory():
        steps, rng = 0, np.random.default_rng()

        class Noisy(gymnasium.RewardWrapper):
            def reward(self, reward):
                nonlocal steps
                steps += 1
                return steps + rng.random()

        return Noisy(Walk())

    check_goes_on(factory(), factory())


@pytest.mark.parametrize("fast", [False, True])
def test_a_method_that_was_patched_on_the_instance_still_calls_the_original(fast):
    def factory():
        env = gymnasium.make("Pendulum-v1")
        accelerate([env] if fast else [])
        step = env.unwrapped.step
        env.unwrapped.step = lambda action: step(-action)
        return env

    check_goes_on(factory(), factory())


def test_a_function_that_the_target_lacks_comes_with_the_state():
    source, scale = Walk(), 3
    source.draw = lambda env: scale * np.pi
    assert copied(source).step(0)[0] == 3 * np.pi


class Slotted:
    __slots__ = ("__hidden", "unset")

    def __init__(self, value):
        self.__hidden = value

    def value(self):
        return self.__hidden


class Forgetful(gymnasium.utils.EzPickle):
    count = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Cell:
    x: int


class Phase:
    def __init__(self, name):
        self.name = name


IDLE, NOTHING = Phase("idle"), object()
Colour = enum.Enum("Colour", "RED GREEN")


class Comparing(Walk):
    def is_idle(self):
        return self.phase is IDLE and self.item is NOTHING and self.colour is Colour.RED


def test_slots_records_and_objects_with_a_lossy_pickle_are_kept_whole():
    inner = Forgetful()
    inner.count = 5
    env = holding(slotted=Slotted(2), inner=inner, cells={Cell(1): 2}, recent=collections.deque([1], 3))
    env.parent = weakref.ref(env)
    env = copied(env)
    assert (env.slotted.value(), env.inner.count, env.cells, env.recent.maxlen) == (2, 5, {Cell(1): 2}, 3)
    assert not hasattr(env.slotted, "unset") and env.parent() is env


def test_constants_and_the_global_generators_keep_their_identity():
    source = Comparing()
    vars(source).update(phase=IDLE, item=NOTHING, colour=Colour.RED, draws=[np.random.rand, random.choice])
    target = copied(source, Comparing())
    assert target.is_idle()
    assert [draw.__self__ for draw in target.draws] == [np.random.rand.__self__, random.choice.__self__]


def test_a_generator_stays_shared_between_layers_and_spaces_keep_theirs():
    source, target = (wrappers.TimeLimit(gymnasium.make("CartPole-v1").unwrapped, 9) for _ in range(2))
    source.rng = source.env.np_random
    source.action_space.sample()
    copied(source, target)
    assert target.rng is target.env.np_random
    assert [target.action_space.sample() for _ in range(40)] == [
        source.action_space.sample() for _ in range(40)
    ]


@given(st.lists(st.tuples(st.slices(6), st.slices(4), st.booleans()), min_size=1, max_size=4))
def test_arrays_that_share_memory_still_do(cuts):
    whole = np.arange(24.0).reshape(6, 4)
    source = holding(
        views=[whole[rows, columns].T if flip else whole[rows, columns] for rows, columns, flip in cuts]
    )
    target = copied(source)
    for env in source, target:
        for view in env.views:
            view *= 2
    assert [view.tolist() for view in target.views] == [view.tolist() for view in source.views]


def test_records_and_torch_tensors_that_view_an_array_still_do():
    import torch  # The run under the newest Python has none, and leaves this test out.

    table, grid = np.zeros(2, [("x", float)]), np.zeros(4)
    env = copied(holding(table=table, row=table[1], grid=grid, tensor=torch.from_numpy(grid)[2:]))
    env.row["x"] = 1
    env.tensor += 1
    assert env.table["x"].tolist() == [0, 1] and env.grid.tolist() == [0, 0, 1, 1]


def test_a_torch_model_keeps_the_gradients_that_it_has_gathered():
    import torch

    source = holding(model=torch.nn.Linear(1, 1), scale=torch.ones(1, requires_grad=True))
    source.model(3 * source.scale).backward()
    env = copied(source)
    assert env.model.weight.grad.item() == 3 and env.scale.grad == source.scale.grad


@pytest.mark.parametrize("dtype, requires_grad", [("bfloat16", False), ("bfloat16", True), ("float32", True)])
def test_torch_tensors_that_share_memory_still_do(dtype, requires_grad):
    import torch

    whole = torch.arange(4, dtype=getattr(torch, dtype)).requires_grad_(requires_grad)
    env = copied(holding(whole=whole, odd=whole.detach()[1::2], last=whole[3]))
    env.odd += 4
    assert (env.whole.dtype, env.whole.requires_grad, env.whole.is_leaf) == (whole.dtype, requires_grad, True)
    assert env.whole.tolist() == [0, 5, 2, 7] and env.last.item() == 7


def test_a_view_that_torch_would_copy_is_refused():
    import torch

    whole = torch.zeros(2, dtype=torch.cfloat)
    with pytest.raises(snapshots.CannotSave, match=r"Walk\.view is a Tensor.*view of another tensor"):
        snapshots.save(holding(whole=whole, view=whole.conj()))


@pytest.mark.parametrize("start", [iter, reversed])
@pytest.mark.parametrize("view", [dict.keys, dict.values, dict.items])
@pytest.mark.parametrize("taken", [0, 1, 3])
def test_an_iterator_over_a_dict_sees_later_changes(start, view, taken):
    source = holding(stock=collections.Counter("abbccc"))
    source.due = start(view(source.stock))
    for _ in range(taken):
        next(source.due)
    target = copied(copied(source))
    for env in source, target:
        env.stock["b"] += 7
    assert list(target.due) == list(source.due)


def test_a_read_only_view_of_a_dict_still_shows_it():
    stock = {"wood": 1}
    env = copied(holding(view=types.MappingProxyType(stock), stock=stock))
    env.stock["wood"] += 1
    assert env.view == {"wood": 2}


CHANGES = st.lists(
    st.tuples(st.sampled_from(["add", "add", "discard", "pop"]), st.integers(0, 200)), max_size=150
)


@given(CHANGES, CHANGES)
def test_a_set_goes_on_in_the_same_order(before, after):
    def apply(cells, changes):
        for name, number in changes:
            if name != "pop":
                getattr(cells, name)((number % 7, number // 7))
            elif cells:
                cells.pop()
            yield list(cells)

    source = holding(cells=set())
    list(apply(source.cells, before))
    source.frozen = frozenset(source.cells)
    target = copied(source)
    assert list(target.frozen) == list(source.frozen)
    assert list(apply(target.cells, after)) == list(apply(source.cells, after))


class Cells(set):
    def add(self, cell):
        self.added = getattr(self, "added", 0) + 1
        super().add(cell)


def test_a_subclass_of_set_goes_on_in_the_same_order():
    source = holding(cells=Cells(range(0, 900, 7)))
    source.cells.add(1)
    source.cells.difference_update(range(30, 800))
    source.cells.pop()
    source.cells.add(0)
    cells = copied(source).cells
    assert type(cells) is Cells and cells.added == 2
    assert list(cells) == list(source.cells) and cells.pop() == source.cells.pop()


class AttributeDict(dict):
    def __init__(self, **values):
        super().__init__(values)
        self.__dict__ = self


def test_a_dict_that_holds_an_objects_attributes_still_does():
    args = argparse.Namespace(speed=1)
    env = copied(holding(config=AttributeDict(), settings=vars(args), args=args))
    env.config.level = 2
    env.args.speed += 2
    assert copied(env).config.level == 2
    assert env.config == {"level": 2} and env.settings == {"speed": 3}


def test_the_dicts_of_a_namespace_and_of_a_layer_still_hold_their_attributes():
    args = types.SimpleNamespace(speed=1)
    source = holding(settings=vars(args), args=args, level=0)
    source.own = vars(source)
    env = copied(source)
    env.args.speed += 2
    env.level += 1
    assert env.settings == {"speed": 3} and env.own["level"] == 1


@dataclasses.dataclass(unsafe_hash=True)
class Room:
    place: object = None
    doors: object = dataclasses.field(default=None, compare=False)


@pytest.mark.parametrize("collect", [set, frozenset, dict.fromkeys])
@pytest.mark.parametrize("place", [int, lambda number: (number, "a"), Cell])
def test_objects_that_hash_their_attributes_are_found_in_a_cycle(collect, place):
    rooms = [Room(place(number)) for number in range(3)]
    for room in rooms:
        room.doors = collect(other for other in rooms if other is not room)
    rooms = copied(holding(rooms=rooms)).rooms
    assert [[other in room.doors for other in rooms] for room in rooms] == (np.eye(3) == 0).tolist()


def test_a_large_read_only_array_is_left_out_and_must_be_the_same():
    def factory(seed):
        prices = np.random.default_rng(seed).random(300_000)
        prices.flags.writeable = False
        return holding(prices=prices)

    source, target = factory(0), factory(0)
    source.window, prices = source.prices[200_000:], target.prices
    state = snapshots.save(source)
    load(target, state)
    assert len(state) < 10_000 and target.prices is prices and target.window.base is prices
    assert (target.window == source.window).all()
    with pytest.raises(shmvec.UsageError, match=r"Walk\.prices: it was a large read-only array"):
        snapshots.loader(factory(1), state)


def test_equipment_stays_as_the_live_env_has_it(tmp_path):
    def factory(name, file):
        shared = multiprocessing.RawArray("d", 2)
        helper = types.SimpleNamespace(lock=threading.Lock(), file=file)
        log, screen = logging.getLogger(name), pygame.Surface((2, 2))
        return holding(helper=helper, log=log, screen=screen, scores=np.frombuffer(shared), render_mode=name)

    with open(tmp_path / "a", "w") as first, open(tmp_path / "b", "w") as second:
        source, target = factory("a", first), factory("b", second)
        before = vars(target) | vars(target.helper)
        copied(source, target)
    after = vars(target) | vars(target.helper)
    assert all(after[name] is before[name] for name in before.keys() - {"draw", "helper"})


def test_a_sprite_that_the_target_lacks_brings_its_image():
    sprite = types.SimpleNamespace(image=pygame.Surface((2, 2)), rect=pygame.Rect(1, 2, 3, 4))
    sprite.image.fill("red")
    (arrived,) = copied(holding(sprites=[sprite])).sprites
    assert arrived.image.get_at((1, 1)) == pygame.Color("red") and arrived.rect == sprite.rect


def test_sb3s_monitor_goes_on_writing_to_its_own_file(tmp_path):
    from stable_baselines3.common.monitor import Monitor

    source, target = (Monitor(wrappers.TimeLimit(Walk(), 5), str(tmp_path / name)) for name in "ab")
    source.reset()
    play(source, 3)
    play(copied(source, target), 2)
    source.close()
    target.close()
    rows = [(tmp_path / f"{name}.monitor.csv").read_text().splitlines()[2:] for name in "ab"]
    assert rows[0] == [] and [row.split(",")[1] for row in rows[1]] == ["5"]


def test_an_episode_keeps_its_duration_under_another_clock(monkeypatch):
    source, target = (wrappers.RecordEpisodeStatistics(wrappers.TimeLimit(Walk(), 1)) for _ in range(2))
    monkeypatch.setattr(time, "perf_counter", lambda: 1000.0)
    source.reset()
    monkeypatch.setattr(time, "perf_counter", lambda: 1002.0)
    state = snapshots.save(source)
    monkeypatch.setattr(time, "perf_counter", lambda: 7.0)
    assert load(target, state).step(0)[4]["episode"]["t"] == 2


class Supplying(Walk):
    def __init__(self):
        super().__init__(draw=lambda env: next(env.counter) + env.noise["rng"].random())
        self.noise = {"rng": self.np_random}
        self.load_state_dict({"count": 0})

    def reset(self, **keywords):
        return np.array(0.0), {}

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        def count():
            while True:
                self.count += 1
                yield self.count

        self.count, self.counter = state["count"], count()


class SupplyingAll(Walk):
    def state_dict(self):
        return {"all": vars(self)}

    def load_state_dict(self, state):
        vars(self).update(state["all"])


def test_a_layer_may_supply_its_own_dict():
    source = SupplyingAll()
    source.level = 3
    assert copied(source, SupplyingAll()).level == 3


class SupplyingWrapper(gymnasium.Wrapper):
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def test_a_layer_supplies_its_own_state_and_its_generator_is_added():
    check_goes_on(*(wrappers.TimeLimit(Supplying(), 7) for _ in range(2)))


def test_the_state_of_a_wrapper_stands_for_that_wrapper_alone():
    check_goes_on(SupplyingWrapper(Walk()), SupplyingWrapper(Walk()))


class Handle:
    def __del__(self):
        """As if it freed a simulator by its number."""


class Tagged(np.ndarray):
    pass


def tagged():
    array = np.zeros(2).view(Tagged)
    array.tag = 1
    return array


@pytest.mark.parametrize(
    "build",
    [
        socket.socket,
        lambda: multiprocessing.Pipe()[0],
        lambda: open(__file__),  # noqa: SIM115
        lambda: (x for x in "ab"),
        threading.Thread,
        Handle,
        tagged,
        lambda: types.ModuleType("pybullet"),
        lambda: [buffer := bytearray(8), np.frombuffer(buffer)],
        lambda: [array := np.zeros(2), np.ma.array(array)],
        lambda: [cells := Cells(), vars(cells)],
        lambda: [stock := collections.OrderedDict(a=1), iter(stock.values())],
    ],
)
def test_what_cannot_be_restored_is_refused_by_its_place(build):
    value = build()
    env = wrappers.TimeLimit(holding(parts={"one": value}), 9)
    with pytest.raises(snapshots.CannotSave, match=r"^Walk\.parts\['one'\].* Give Walk.*load_state_dict"):
        snapshots.save(env)
    getattr(value, "close", list)()


SCRIPT = """
import collections, enum, pathlib, sys
import gymnasium, numpy as np
from shmvec.envs import snapshots

Move = collections.namedtuple("Move", "size")
Side = enum.Enum("Side", "LEFT RIGHT")
noise = np.random.default_rng()

class Particle:
    def __init__(self, move):
        self.move, self.side = move, Side.LEFT
    def version(self):
        return VERSION

def shape(reward):
    return reward + noise.random()

class Env(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)
    def reset(self, seed=None, options=None):
        self.particle = Particle(Move(self.np_random.random()))
        def version():
            return VERSION
        self.version = version
    def step(self, action):
        assert type(self.particle) is Particle and self.particle.side is Side.LEFT
        return 0, self.particle.move.size, False, False, {}

env, file = gymnasium.wrappers.TransformReward(Env(), lambda x: shape(x)), pathlib.Path(sys.argv[1])
if file.exists():
    snapshots.loader(env, file.read_bytes())()
else:
    env.reset()
    file.write_bytes(snapshots.save(env))
print(env.step(0)[1], env.env.particle.version(), env.env.version())
"""


def test_a_new_run_of_an_edited_script_keeps_its_own_definitions(tmp_path):
    def run(version):
        command = [
            sys.executable,
            "-c",
            "\n" * version + SCRIPT.replace("VERSION", str(version)),
            tmp_path / "state",
        ]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.split()

    reward, *versions = run(1)
    assert versions == ["1", "1"] and run(2) == [reward, "2", "2"]
