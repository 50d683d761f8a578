"""numba's disk cache when it is damaged, and numba when it is turned off."""

import errno
import itertools

import numba
import pytest
from numba.core import caching

from shmvec.compiled.cached import cached_kernel
from tests.support import run_script


def add(x):
    return x + 0x12345678


def loads_from_disk():
    kernel = cached_kernel(add)
    assert kernel(1) == 0x12345679
    return bool(kernel.stats.cache_hits)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


def test_a_damaged_file_is_compiled_again_and_replaced(tmp_path):
    assert [loads_from_disk(), loads_from_disk()] == [False, True]
    damages = [lambda _: b"", lambda data: data[:-9], lambda data: data[:40] + bytes(len(data) - 40)]
    other_code = "*.nbc", lambda data: data.replace(b"\x78\x56\x34\x12", b"\x00\x56\x34\x12")
    other_name = "*.nbi", lambda data: data.replace(b"test_cache.add", b"test_cache/add")
    for pattern, damage in *itertools.product(["*.nbi", "*.nbc"], damages), other_code, other_name:
        (file,) = tmp_path.rglob(pattern)
        file.write_bytes(damage(file.read_bytes()))
        assert [loads_from_disk(), loads_from_disk()] == [False, True]


def test_the_code_of_another_signature_is_not_loaded(tmp_path):
    kernel = cached_kernel(add)
    kernel(1), kernel(0.5)
    for_int, for_float = sorted(tmp_path.rglob("*.nbc"))
    for_int.write_bytes(for_float.read_bytes())
    assert [loads_from_disk(), loads_from_disk()] == [False, True]


def test_a_full_disk_costs_only_the_compilation(monkeypatch):
    def full(self, path):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(caching.IndexDataCacheFile, "_open_for_write", full)
    assert [loads_from_disk(), loads_from_disk()] == [False, False]


def test_without_the_jit_compiled_envs_say_so_and_the_rest_works(tmp_path):
    source = """
        import os
        os.environ["NUMBA_DISABLE_JIT"] = "1"
        import gymnasium as gym, numpy as np, shmvec

        for workers in None, 0, 1:
            try:
                shmvec.make_vec("shmvec/CartPole-v1", 4, vector_kwargs={"num_workers": workers})
            except shmvec.ShmvecError as error:
                print("NUMBA_DISABLE_JIT is set" in str(error))
        assert np.allclose(shmvec.sincos(2.0), (np.sin(2), np.cos(2)), rtol=1e-15, atol=0)
        assert shmvec.gae([[1.0]], [[0.0]], [2.0], [[False]], [[False]], [[0.0]], gamma=0.5, lam=1)[0] == 2
        env_fns = [lambda: gym.make("CartPole-v1")] * 2
        with shmvec.RolloutCollector(env_fns, 4, normalizer=shmvec.Normalizer(), num_workers=0) as collector:
            assert np.isfinite(collector.collect(lambda obs: [0, 1]).obs).all()
    """
    assert run_script(source, tmp_path).split() == ["True"] * 3
