"""An env sees the interpreter that the trainer's script set up."""

import os
import random
import warnings

import numpy as np
import pytest

import shmvec
from tests.support import Probe, run_script


def test_arguments_and_flags(tmp_path):
    source = """
        import argparse, shmvec, warnings
        from tests.support import Probe

        def look(env=None):
            parser = argparse.ArgumentParser()
            parser.add_argument("--level")
            flags = sys.flags.optimize, sys.flags.utf8_mode, sys.flags.safe_path, sys.stdout.write_through
            return parser.parse_args().level, sys.argv, flags, sys._xoptions, sys.warnoptions

        for workers in 1, 2:
            with shmvec.Pool([Probe] * 2, num_workers=workers) as pool:
                print(look()[0] if (seen := pool.call("run", look)) == [look()] * 2 else seen)
    """
    flags = "-u", "-O", "-X", "utf8", "-X", "mine=a b", "-W", "ignore::ImportWarning"
    environ = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    printed = run_script(source, tmp_path, flags=flags, arguments=["--level", "é $9"], env=environ)
    assert printed == "é $9\n" * 2


class Slippery(UserWarning):
    pass


@pytest.mark.parametrize("method", [None, "fork"])
def test_warning_filters_and_float_errors(method):
    warnings.simplefilter("error", Slippery)
    warnings.filterwarnings("error", message="ice")
    with np.errstate(divide="raise"), shmvec.Pool([Probe], start_method=method) as pool:
        with pytest.raises(Slippery):
            pool.call("run", lambda _: warnings.warn("wet", Slippery, stacklevel=1))
        with pytest.raises(UserWarning, match="ice"):
            pool.call("run", lambda _: warnings.warn("ice ahead", stacklevel=1))
        with pytest.raises(FloatingPointError):
            pool.call("run", lambda _: np.ones(1) / 0)
        assert pool.call("run", lambda _: warnings.warn("dry", stacklevel=1)) == [None]


@pytest.mark.parametrize(
    "options",
    [{}, {"worker_environ": lambda worker: {"GPU": str(worker)}}, {"start_method": "spawn"}],
    ids=["template", "each by itself", "spawn"],
)
def test_all_workers_hash_strings_alike(options, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    with shmvec.Pool([Probe] * 2, num_workers=2, max_restarts=1, **options) as pool:
        hashes = pool.call("run", lambda _: hash("key"))
        os.kill(pool.worker_pids[0], 9)
        pool.reset()
        assert len({*hashes, *pool.call("run", lambda _: hash("key"))}) == 1
    assert "PYTHONHASHSEED" not in os.environ


@pytest.mark.parametrize("method", [None, "fork"])
def test_a_seeded_script_repeats_itself_with_other_streams_in_each_worker_and_pool(method, tmp_path):
    source = f"""
        import os, random, numpy as np, shmvec
        from tests.support import Probe
        draw = lambda _=None: (random.random(), np.random.rand())
        random.seed(1), np.random.seed(int(sys.argv[1]))
        for _ in range(2):
            with shmvec.Pool([Probe] * 2, num_workers=2, max_restarts=1, start_method={method!r}) as pool:
                print(*sum(pool.call("run", draw), ()))
                os.kill(pool.worker_pids[0], 9)
                pool.reset()
                print(*pool.call("run", draw, env_ids=0)[0])
        print(*draw())
    """
    first, again, other = (run_script(source, tmp_path, arguments=[seed]).split() for seed in "112")
    assert first == again
    assert len(set(first)) == len(first) == 14
    assert first[::2] == other[::2]
    assert set(first[1::2]).isdisjoint(other)
    assert first[-2:] == [str(random.Random(1).random()), str(np.random.RandomState(1).rand())]


def test_without_extras_the_package_can_be_explored(tmp_path):
    source = """
        for name in "stable_baselines3 tianshou torch minari h5py ray pettingzoo matplotlib".split():
            sys.modules[name] = None
        import pydoc, shmvec
        from shmvec import *
        print("RolloutCollector" in pydoc.render_doc(shmvec), Pool.__name__)
        try:
            shmvec.ShmVecEnv
        except ImportError as error:
            print(*error.__notes__)
    """
    explored, refusal = run_script(source, tmp_path).splitlines()
    assert explored == "True Pool"
    assert "pip install stable-baselines3" in refusal


@pytest.mark.parametrize(("platform", "way"), [("darwin", "Linux container"), ("win32", "WSL 2")])
def test_other_systems_get_one_clear_message(platform, way, tmp_path):
    source = f"""
        import multiprocessing, ctypes, rich.console
        sys.platform = {platform!r}
        sys.modules.update(fcntl=None, resource=None, posix_ipc=None)
        import shmvec
        from shmvec.cli.main import main
        for name in "ShmVectorEnv", "gae", "WorkerSet":
            try:
                getattr(shmvec, name)
            except shmvec.ShmvecError as error:
                print(error)
        sys.stderr = sys.stdout
        print(main(["bench", "CartPole-v1"]))
    """
    *messages, status = run_script(source, tmp_path).splitlines()
    assert ["only on Linux" in line and way in line for line in messages] == [True] * 4
    assert status == "1"


def test_a_python_built_against_an_old_c_library(tmp_path):
    source = """
        import os, shmvec
        from tests.support import counters
        for name in "memfd_create", "pidfd_open", "getrandom", "copy_file_range":
            vars(os).pop(name, None)
        with shmvec.Pool(counters(2)) as pool:
            pool.set_attr("large", bytes(100_000))
            print(len(pool.get_attr("large")[1]))
    """
    assert run_script(source, tmp_path) == "100000\n"
