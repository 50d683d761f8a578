import os
import types
from functools import partial

import numpy as np
import pytest
from gymnasium import spaces

import shmvec
from shmvec.ipc import linux
from tests.conftest import descriptors
from tests.support import Scripted, counters, run_script


def test_a_ring_larger_than_dev_shm_gets_other_backing(monkeypatch):
    """Mounting a real 64 MB /dev/shm takes privileges, so only the size that it reports is changed."""
    monkeypatch.setattr(os, "statvfs", lambda _: types.SimpleNamespace(f_bavail=64 << 10, f_frsize=1 << 10))
    space = spaces.Box(0, 255, (8 << 20,), np.uint8)
    fns = [partial(Scripted, space, lambda t: np.full(8 << 20, t, np.uint8))] * 2
    with shmvec.Pool(fns, start_method="fork") as pool:
        pool.reset()
        assert (pool.step([0, 0]).obs == 1).all()
        in_shm = [os.fstat(fd).st_size for fd, to in descriptors().items() if to.startswith("/dev/shm")]
        assert max(in_shm) < 32 << 20


def test_a_ring_larger_than_memory_is_refused_with_the_sizes():
    space = spaces.MultiBinary(1 << 40)
    with pytest.raises(shmvec.ShmvecError, match=r"needs [\d,]{17,} bytes of memory, and [\d,]+ are free"):
        shmvec.Pool([partial(Scripted, space)] * 2, start_method="fork")


def test_every_descriptor_limit_works_or_says_what_to_do(tmp_path):
    source = """
        import os, psutil, resource, shmvec
        from tests.support import counters
        shmvec.Pool(counters(1), start_method="fork").close()
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        for spare in range(3, 16 + 8 * 3):
            limit = psutil.Process().num_fds() + spare
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            try:
                with shmvec.Pool(counters(3), num_workers=3, start_method="fork") as pool:
                    pool.reset()
                    print(pool.step([0] * 3).rewards.sum())
            except shmvec.ShmvecError as error:
                print("ulimit" if "ulimit -n" in str(error) else repr(error))
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
            assert not psutil.Process().children(), limit
    """
    outcomes = run_script(source, tmp_path).splitlines()
    assert set(outcomes) == {"ulimit", "3.0"}
    assert outcomes[-1] == "3.0"


def test_one_core_and_more_workers_than_cores():
    cores = linux.allowed_cores()
    os.sched_setaffinity(0, cores[:1])
    try:
        for workers, started in (None, 1), (12, 12):
            with shmvec.Pool(counters(12, length=999), num_workers=workers, start_method="fork") as pool:
                pool.reset()
                assert len(pool.worker_pids) == started
                assert sum(pool.step([0] * 12).rewards.sum() for _ in range(100)) == 12 * 5050
    finally:
        os.sched_setaffinity(0, cores)


@pytest.mark.parametrize(
    "files",
    [
        {"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "50000 100000"},
        {
            "proc/self/cgroup": "3:cpu,cpuacct:/a",
            "sys/fs/cgroup/cpu,cpuacct/a/cpu.cfs_quota_us": "100000",
            "sys/fs/cgroup/cpu,cpuacct/a/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["v2", "v1"],
)
def test_a_cgroup_quota_caps_the_usable_cores(files, tmp_path, monkeypatch):
    monkeypatch.setattr(linux, "allowed_cores", lambda: list(range(64)))
    assert linux.usable_cores(tmp_path) == 64
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert linux.usable_cores(tmp_path) == 1
