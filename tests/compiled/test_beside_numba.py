"""Programs that use numba themselves."""

import os

from tests.support import run_script


def test_compiled_envs_compile_after_something_else_has(tmp_path):
    source = """
        import numba, shmvec
        numba.njit(lambda x: x + 1)(1)
        with shmvec.make_vec("shmvec/CartPole-v1", 2, vector_kwargs={"num_workers": 0}) as envs:
            print(envs.reset(seed=0)[0].all())
    """
    assert run_script(source, tmp_path, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}) == "True\n"


def test_a_forked_worker_compiles_after_the_trainer_has_started_numbas_threads(tmp_path):
    source = """
        import numba, shmvec
        from tests.support import Probe
        numba.get_num_threads()
        make = lambda: Probe((numba.njit(lambda x: x + 1)(1), numba.get_num_threads()))
        with shmvec.Pool([make], start_method="fork") as pool:
            print(*pool.get_attr("held"))
    """
    assert run_script(source, tmp_path, env=os.environ | {"NUMBA_NUM_THREADS": "2"}) == "(2, 1)\n"
