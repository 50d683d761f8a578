"""The rows of the full comparison, and the settings that each is tried with."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from benchmarks import peers
from benchmarks.cases import Case
from shmvec.bench import contenders

# Each library's module, its name on PyPI, and the `.venv-NAME` that `install_peers` puts it in.
LIBRARIES = {
    "shmvec": ("shmvec", None),
    "gymnasium": ("gymnasium", None),
    "stable_baselines3": ("stable-baselines3", None),
    "tianshou": ("tianshou", "peers"),
    "torchrl": ("torchrl", "peers"),
    "pufferlib": ("pufferlib", "pufferlib"),
    "envpool": ("envpool", "peers"),
    "ale_py": ("ale-py", None),
}


@dataclass(frozen=True)
class Entrant:
    """`setup` is called with the case's envs and with each of `settings`; the fastest one counts."""

    label: str
    library: str
    setup: Callable
    settings: list[dict]
    first_ready: bool = False
    native: bool = False  #: It runs its own C++ env.
    process_per_env: bool = False

    @property
    def name(self) -> str:
        return self.label + ", first-ready" * self.first_ready + " (C++ env)" * self.native


def entrants(case: Case, cores: int) -> Iterator[Entrant]:
    """The sweeps have only those that step in lockstep, and the stacks have no Tianshou or TorchRL."""
    python = list(_python_entrants(case, cores))
    if case.stack:
        python = [entrant for entrant in python if entrant.library not in ("tianshou", "torchrl")]
    for entrant in (*python, *_native_entrants(case, cores)):
        if entrant.settings and (case.group == "workloads" or not entrant.first_ready):
            yield entrant


def _python_entrants(case: Case, cores: int) -> Iterator[Entrant]:
    fns, count = case.workload.fns, case.workload.num_envs
    # Pong takes seconds to start, and a pipe is no way to move its frames.
    sharing = [True] if case.workload.name.startswith("pong") else [True, False]

    def entrant(label, library, setup, settings=({},), **traits):
        return Entrant(label, library, partial(setup, fns), list(settings), **traits)

    def sb3(kind):
        return partial(contenders.sb3_vec_env, kind=kind)

    def divisor_up_to(limit):
        return max(n for n in range(1, max(limit, 1) + 1) if count % n == 0)

    yield entrant("shmvec ShmVectorEnv", "shmvec", contenders.shm_vector_env)
    settings = [{"accelerate": False}] * (case.group == "workloads")
    yield entrant("shmvec ShmVectorEnv, accelerate=False", "shmvec", contenders.shm_vector_env, settings)
    settings = [{"num_workers": n} for n in sorted({min(4 * cores, count), count})] * case.sleeps
    yield entrant("shmvec ShmVectorEnv, more workers", "shmvec", contenders.shm_vector_env, settings)
    many = [{"batch_size": count // 4, "num_workers": min(4 * cores, count)}] * case.sleeps
    settings = [{"batch_size": count // 2}, *many]
    yield entrant("shmvec Pool", "shmvec", contenders.first_ready_pool, settings, first_ready=True)

    yield entrant("Gymnasium SyncVectorEnv", "gymnasium", contenders.sync_vector_env, [{"copy": False}])
    settings = [{"copy": False, "shared_memory": shared} for shared in sharing]
    yield entrant(
        "Gymnasium AsyncVectorEnv", "gymnasium", contenders.async_vector_env, settings, process_per_env=True
    )
    yield entrant("SB3 DummyVecEnv", "stable_baselines3", sb3("DummyVecEnv"))
    yield entrant("SB3 SubprocVecEnv", "stable_baselines3", sb3("SubprocVecEnv"), process_per_env=True)

    settings = [{"share_memory": shared} for shared in sharing]
    yield entrant("Tianshou", "tianshou", peers.tianshou, settings, process_per_env=True)
    settings = [{"share_memory": False, "wait_num": count // 4}] * case.sleeps
    yield entrant("Tianshou", "tianshou", peers.tianshou, settings, first_ready=True, process_per_env=True)
    yield entrant("TorchRL ParallelEnv", "torchrl", peers.torchrl, process_per_env=True)

    # Its parent spins, so it may do best with a core left over. It takes only even splits.
    workers = sorted({divisor_up_to(limit) for limit in (cores - 1, cores, 4 * cores * case.sleeps)})
    settings = [{"num_workers": n, "batch_size": count} for n in workers]
    yield entrant("PufferLib", "pufferlib", peers.pufferlib, settings)
    settings = [{"num_workers": n, "batch_size": count // (4 if n % 4 == 0 else n)} for n in workers if n > 1]
    yield entrant("PufferLib", "pufferlib", peers.pufferlib, settings, first_ready=True)


def _native_entrants(case: Case, cores: int) -> Iterator[Entrant]:
    count = case.workload.num_envs
    for label, library, setup in ("EnvPool", "envpool", peers.envpool), ("ale-py", "ale_py", peers.ale):
        if library in case.native:
            name, options = case.native[library]
            # With a very cheap env, one thread can beat several.
            threads = sorted({1, cores}) if name.startswith(("CartPole", "Pendulum")) else [cores]
            for batch_size in count, count // 2:
                yield Entrant(
                    label,
                    library,
                    partial(setup, name, num_envs=count, **options),
                    [{"batch_size": batch_size, "num_threads": n} for n in threads],
                    first_ready=batch_size < count,
                    native=True,
                )
