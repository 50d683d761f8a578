"""Classes, functions and globals of the user's script."""

import subprocess
import sys

import pytest

from tests.support import ROOT, run_script

METHODS = pytest.mark.parametrize("method", [None, "fork"])


@METHODS
def test_its_classes_are_members_of_main(method, tmp_path):
    source = f"""
        import inspect, pickle, gymnasium as gym, shmvec
        from tests.support import Probe

        class Registered(Probe): pass
        class Late(Probe): pass
        class Saved: size = 3
        def build(): return Registered()
        gym.register("Registered-v0", "__main__:Registered")
        gym.register("Built-v0", "__main__:build")
        saved = pickle.dumps(Saved())

        def late():
            gym.register("Late-v0", "__main__:Late")
            return gym.make("Late-v0")

        def look(env):
            again = pickle.loads(pickle.dumps(env))
            return type(again), type(pickle.loads(saved)), inspect.getsource(type(env)).strip()

        fns = [lambda: gym.make("Registered-v0"), lambda: gym.make("Built-v0"), late]
        with shmvec.Pool(fns, num_workers=2, start_method={method!r}) as pool:
            kinds = Registered, Registered, Late
            assert pool.call("run", look) == [(k, Saved, f"class {{k.__name__}}(Probe): pass") for k in kinds]
            print(pool.call("run", lambda _: hasattr(sys.modules["__main__"], "Missing")))
    """
    assert run_script(source, tmp_path) == "[False, False, False]\n"


@METHODS
def test_class_state_lasts_and_only_the_trainers_changes_replace_it(method, tmp_path):
    source = f"""
        import gc, shmvec
        from tests.support import Probe
        BONUS, TOTAL = 0, 0

        class Task:
            installed, level, seen = 0, 1, []
            def __call__(self, env):
                global TOTAL
                gc.collect()
                Task.installed += 1
                Task.seen.append(1)
                TOTAL += 10
                return Task.installed, len(Task.seen), TOTAL, Task.level, BONUS

        with shmvec.Pool([Probe], start_method={method!r}) as pool:
            for _ in range(2):
                print(*pool.call("run", Task())[0])
            Task.level, BONUS = 2, 5
            print(*pool.call("run", Task())[0], Task.installed)
    """
    assert run_script(source, tmp_path).splitlines() == ["1 1 10 1 0", "2 2 20 1 0", "3 3 30 2 5 0"]


@METHODS
def test_globals_are_each_envs_own_but_for_those_of_worker_init(method, tmp_path):
    source = f"""
        import numpy as np, shmvec
        from tests.support import Probe
        DEVICE, CONFIG, history, rng = None, {{}}, [], np.random.default_rng(0)

        class Env(Probe):
            def device(self): return DEVICE

        def init(worker):
            global DEVICE
            DEVICE = CONFIG["gpu"] = worker

        def make():
            history.append(shmvec.env_index())
            return Env((DEVICE, CONFIG["gpu"], history, int(rng.integers(100))))

        with shmvec.Pool([make] * 4, num_workers=2, worker_init=init, start_method={method!r}) as pool:
            print(pool.call("device"), *pool.get_attr("held"))
    """
    held = " ".join(str((env // 2, env // 2, [env], 85)) for env in range(4))
    assert run_script(source, tmp_path) == f"[0, 0, 1, 1] {held}\n"


def test_tracebacks_show_the_lines_of_a_script_and_of_a_notebook_cell(tmp_path):
    source = """
        import linecache, traceback, shmvec
        from tests.support import Probe

        class Env(Probe):
            def fail(self):
                return {}["speed"]  # in the script

        cell = "def fail(env):\\n    return 1 / 0  # in a cell\\n"
        linecache.cache["<cell 1>"] = len(cell), None, cell.splitlines(True), "<cell 1>"
        exec(compile(cell, "<cell 1>", "exec"))
        with shmvec.Pool([Env]) as pool:
            for call in ["fail"], ["run", fail]:
                try:
                    pool.call(*call)
                except Exception as error:
                    print(error.__cause__)
    """
    printed = run_script(source, tmp_path)
    assert 'script.py", line 8, in fail\n    return {}["speed"]  # in the script' in printed
    assert "return 1 / 0  # in a cell" in printed


def test_an_env_may_spawn_processes_although_the_script_has_no_main_guard(tmp_path):
    source = """
        import multiprocessing, shmvec
        from tests.support import Probe
        print("ran")

        def make():
            (process := multiprocessing.get_context("spawn").Process(target=int)).start()
            process.join()
            return Probe(process.exitcode)

        with shmvec.Pool([make]) as pool:
            print(pool.get_attr("held"))
    """
    assert run_script(source, tmp_path) == "ran\n[0]\n"


def test_a_program_given_on_the_command_line():
    source = "import shmvec, tests.support as s\nclass E(s.Probe): pass\n"
    source += "with shmvec.Pool([E] * 2) as p: print(p.call('run', type) == [E, E])"
    assert subprocess.check_output([sys.executable, "-c", source], cwd=ROOT, text=True) == "True\n"
