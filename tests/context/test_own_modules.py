"""The user's own modules: their settings, and their code in a replacement."""

import json
import os
import textwrap

import pytest

from tests.support import run_script

WORLD = """
    import dataclasses, functools, logging, re, threading
    import numpy as np
    from tests.support import Probe

    @dataclasses.dataclass
    class Config:
        wind: float = 0.0

    class Env(Probe):
        friction = 1.0

    GRAVITY, SIZES, TABLE, config, _mode = 9.8, {"arena": [3, 4]}, np.zeros(9), Config(), "easy"
    WORDS, log, lock, pattern = set("abcdefgh"), logging.getLogger(), threading.Lock(), re.compile("a")
    rng, built, _cache = np.random.default_rng(), [], {}

    def reward(): return 1

    def make():
        built.append(1)
        return Env()
"""
WARNINGS = """
    import warnings, shmvec, world
    def warned(*fns, **options):
        with warnings.catch_warnings(record=True, action="always") as seen:
            shmvec.Pool(fns or [world.make] * 2, num_workers=2, **options).close()
        return [str(each.message) for each in seen]
"""


def write(folder, **modules):
    for name, source in modules.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(source))


def test_changed_settings_are_named_in_one_warning(tmp_path):
    write(tmp_path, world=WORLD)
    source = """
    world.rng.random(), world._cache.update(a=1), setattr(world, "__compiled_fn_1", 1)
    print(warned())
    world.GRAVITY, world.config.wind, world.Env.friction, world._mode = 1.6, 2.0, 0.5, "hard"
    world.SIZES["arena"][1] = world.TABLE[7] = 5
    world.reward, world.NEW = lambda: 2, 1
    (message,) = warned()
    print(sorted(__import__("re").findall(r"world\\.([\\w.]+\\w)", message)), "worker_init" in message)
    print(warned(start_method="fork"))
    """
    names = ["Env.friction", "GRAVITY", "NEW", "SIZES", "TABLE", "_mode", "config", "reward"]
    assert run_script(WARNINGS + source, tmp_path).splitlines() == ["[]", f"{names} True", "[]"]


def test_a_setting_that_worker_init_makes_is_not_warned_of(tmp_path):
    write(tmp_path, world=WORLD)
    source = """
    def configure(worker):
        world.GRAVITY = 1.6
    configure(0)
    print(warned(worker_init=configure))
    """
    assert run_script(WARNINGS + source, tmp_path) == "[]\n"


def test_each_worker_imports_own_modules_for_itself(tmp_path):
    write(tmp_path, world=WORLD)
    source = """
        import shmvec, world
        with shmvec.Pool([world.make] * 3, num_workers=3) as pool:
            print(len(set(pool.call("run", lambda _: world.rng.random()))))
    """
    assert run_script(source, tmp_path) == "3\n"


def install(folder, name, source, from_a_folder=False):
    info = folder / f"{name}-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "RECORD").write_text(f"{name}.py,,\n")
    if from_a_folder:
        (info / "direct_url.json").write_text(json.dumps({"url": folder.as_uri(), "dir_info": {}}))
    write(folder, **{name: source})


def test_libraries_on_pythonpath_are_imported_once_and_an_installed_project_is_not(tmp_path):
    source = "import os, numpy, tests.support; pid, rng = os.getpid(), numpy.random.default_rng()\n"
    source += "seeded = numpy.random.default_rng(0)\n"
    install(tmp_path / "packages", "published", source)
    install(tmp_path / "packages", "project", source, from_a_folder=True)
    script = """
        import project, published, shmvec
        from tests.support import Probe
        with shmvec.Pool([lambda: Probe((published, project))] * 3, num_workers=3) as pool:
            for look in lambda x: x.pid, lambda x: x.rng.random(), lambda x: x.seeded.random():
                seen = pool.call("run", lambda env: [*map(look, env.held)])
                print(*(len(set(each)) for each in zip(*seen)))
    """
    environ = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(tmp_path / "packages"), os.environ.get("PYTHONPATH", "")])
    }
    assert run_script(script, tmp_path, env=environ).splitlines() == ["1 3", "3 3", "1 1"]


def test_workers_import_no_library_that_only_the_module_of_a_lambda_uses(tmp_path):
    install(tmp_path, "learner", "")
    install(tmp_path, "simulator", "import os; pid = os.getpid()")
    source = "import learner, simulator; from tests.support import Probe\n"
    write(tmp_path, training=source + "env_fns = [lambda: Probe(simulator.pid)] * 2")
    script = """
        import shmvec, training
        with shmvec.Pool(training.env_fns, num_workers=2) as pool:
            print(len(set(pool.get_attr("held"))), *pool.call("run", lambda env: "learner" in sys.modules))
    """
    assert run_script(script, tmp_path).split() == ["1", "False", "False"]


@pytest.mark.parametrize(
    "leftover",
    [
        "threading.Thread(target=time.sleep, args=[99], daemon=True).start()",
        "file = open(__file__)",
        "folder = tempfile.TemporaryDirectory()",
    ],
)
def test_a_library_that_leaves_a_thread_or_a_file_open_is_imported_by_each_worker(leftover, tmp_path):
    install(tmp_path, "simulator", f"import os, tempfile, threading, time; pid = os.getpid(); {leftover}")
    script = """
        import shmvec, simulator
        from tests.support import Probe
        with shmvec.Pool([lambda: Probe(simulator.pid)] * 2, num_workers=2) as pool:
            print(pool.call("run", lambda _: simulator.pid) == pool.worker_pids)
    """
    assert run_script(script, tmp_path) == "True\n"


def test_a_variable_that_a_factory_sets_precedes_the_import_of_its_env(tmp_path):
    source = "import os, tests.support; pid, GL = os.getpid(), os.getenv('GL')\n"
    install(tmp_path, "simulator", source + "def make(): return tests.support.Probe((pid, GL))")
    script = """
        import os, gymnasium as gym, shmvec
        gym.register("Sim-v0", "simulator:make")
        def make():
            os.environ["GL"] = "egl"
            return gym.make("Sim-v0")
        for factory in make, lambda: gym.make("Sim-v0"):
            with shmvec.Pool([factory] * 2, num_workers=2) as pool:
                pids, backends = zip(*pool.get_attr("held"))
                print(len(set(pids)), *set(backends))
    """
    assert run_script(script, tmp_path).splitlines() == ["2 egl", "1 None"]


@pytest.mark.parametrize("options", ["", "worker_environ=lambda w: dict(GPU=str(w))", "start_method='fork'"])
def test_a_replacement_is_what_the_first_worker_was(options, tmp_path):
    (tmp_path / "project").mkdir()
    write(tmp_path / "project", rules="BONUS = 1", lazy="BONUS = 2")
    source = f"""
        import os, pathlib, shutil, shmvec
        os.chdir("project")
        sys.path.append(os.getcwd())
        import rules
        from tests.support import Probe
        os.environ["LEVEL"], config = "first", dict(size=3)

        def make():
            import lazy
            return Probe((rules.BONUS, lazy.BONUS, os.environ["LEVEL"], config["size"], sys.argv[1:]))

        with shmvec.Pool([make] * 2, num_workers=2, max_restarts=2, {options}) as pool:
            os.environ["LEVEL"], config["size"], sys.argv[1:] = "second", 4, ["x"]
            pathlib.Path("rules.py").write_text("BONUS = 11")
            pathlib.Path("lazy.py").write_text("BONUS = 22")
            for _ in range(2):
                os.kill(pool.worker_pids[1], 9)
                pool.reset()
                print(*pool.get_attr("held"))
                shutil.rmtree(sys.path[-1], ignore_errors=True)
    """
    assert run_script(source, tmp_path).splitlines() == ["(1, 2, 'first', 3, []) (1, 2, 'first', 3, [])"] * 2


def test_a_pool_can_be_made_in_a_deleted_directory_from_a_module_outside_the_path(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    write(tmp_path / "elsewhere", world=WORLD)
    source = """
        import importlib.util, os, shmvec
        spec = importlib.util.spec_from_file_location("world", os.path.abspath("elsewhere/world.py"))
        spec.loader.exec_module(sys.modules.setdefault("world", importlib.util.module_from_spec(spec)))
        os.mkdir("gone"), os.chdir("gone"), os.rmdir("../gone")
        with shmvec.Pool([sys.modules["world"].make] * 2) as pool:
            print(pool.get_attr("friction"))
    """
    assert run_script(source, tmp_path) == "[1.0, 1.0]\n"
