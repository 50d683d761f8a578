"""How factories reach the workers, and what the workers find there."""

import os
import threading

import pytest

import shmvec
from shmvec.ipc import linux
from tests.support import Counter, counters, run_script


def test_a_script_with_no_main_guard_and_classes_of_its_own(tmp_path):
    source = """
        import dataclasses, gymnasium as gym, shmvec
        from tests.support import Counter
        print("ran")
        calls = []

        class Broken(Exception):
            pass

        @dataclasses.dataclass
        class Note:
            text: str
            def log(self):
                calls.append(self.text)

        class Noting(gym.Wrapper):
            def step(self, action):
                if action:
                    raise Broken("wheel")
                return *self.env.step(action)[:4], {"note": Note("hello")}
            def kind(self):
                return type(self)

        class Mine(Counter):
            pass

        gym.register("Mine-v0", Mine)
        method = Note.log
        envs = shmvec.ShmVectorEnv([lambda: Noting(gym.make("Mine-v0"))] * 2)
        envs.reset()
        note = envs.step([0, 0])[4]["note"][1]
        note.log()
        assert type(note) is Note and Note.log is method and calls == ["hello"]
        assert envs.call("kind") == (Noting, Noting)
        try:
            envs.step([0, 1])
        except Broken as error:
            print(error)
    """
    assert run_script(source, tmp_path).split() == ["ran", "wheel"]


def test_each_env_is_built_once_and_none_in_the_parent(tmp_path):
    def make(index):
        with open(tmp_path / str(index), "x") as file:
            file.write(str(os.getpid()))
        return Counter()

    with shmvec.ShmVectorEnv([lambda i=i: make(i) for i in range(5)], num_workers=2) as envs:
        first, second = envs.worker_pids
        assert [int((tmp_path / str(i)).read_text()) for i in range(5)] == [first] * 3 + [second] * 2


def test_one_captured_env_becomes_separate_envs():
    env = Counter()
    with shmvec.Pool([lambda: env] * 3, num_workers=1) as pool:
        pool.reset()
        assert pool.step([0] * 3).obs[:, 2].tolist() == [1] * 3


def test_a_factory_that_cannot_be_pickled_is_forked_with_a_warning():
    lock = threading.Lock()
    with pytest.warns(UserWarning, match="forked"), shmvec.Pool([lambda: lock and Counter(4)]) as pool:
        assert pool.get_attr("index") == [4]
    with pytest.raises(shmvec.ShmvecError, match="cannot be pickled"):
        shmvec.Pool([lambda: lock and Counter()], start_method="spawn")


def test_environment_and_affinity():
    def look(_):
        seen = os.environ["DEVICE"], os.environ["OMP_NUM_THREADS"], linux.allowed_cores()
        return {"seen": seen}

    cores = linux.allowed_cores()
    for pin in False, True:
        options = {"worker_environ": lambda worker: {"DEVICE": f"gpu{worker}"}, "pin_workers": pin}
        with shmvec.Pool(counters(2, length=99, on_step=look), num_workers=2, **options) as pool:
            pool.reset()
            for _ in range(20):
                assert pool.step([0, 0]).infos["seen"].tolist() == [
                    (f"gpu{w}", "1", [cores[w % len(cores)]] if pin else cores) for w in range(2)
                ]
    assert "DEVICE" not in os.environ


def test_the_caller_can_step_a_share_itself():
    fns = counters(4, on_step=lambda _: {"pid": os.getpid()})
    with shmvec.Pool(fns, num_workers=2, caller_steps=True) as pool:
        pool.reset()
        assert pool.step([0] * 4).infos["pid"].tolist() == [os.getpid()] * 2 + pool.worker_pids * 2


def test_importing_loads_nothing_heavy(tmp_path):
    source = """
        import sys, shmvec
        shmvec.Pool, shmvec.ShmVectorEnv, shmvec.make_vec
        print([name for name in ("numba", "torch", "stable_baselines3", "ray") if name in sys.modules])
    """
    assert run_script(source, tmp_path) == "[]\n"
