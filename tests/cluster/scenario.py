"""Runs on real Ray, and pickles what it saw for test_ray.py. It is a script because Ray changes the
process that uses it: its signal handlers, its exception hook and its import path."""

import contextlib
import io
import os
import pickle
import runpy
import sys
import time
from pathlib import Path

import gymnasium as gym
import psutil
import ray
from ray._private import services
from ray.cluster_utils import Cluster as Nodes

from shmvec import WorkerSet
from shmvec.cluster.actors import Actors
from shmvec.cluster.connection import loopback_only
from shmvec.workers.options import Options
from tests.support import ROOT, eventually, is_running
from tests.workerset.parts import Noisy, clipped_pendulum, league_across_a_restart

seen = {}
greeting = None


class Odd(Exception):
    pass


def fail(*args):
    raise Odd("boom")


def error_of(function, *args):
    try:
        function(*args)
    except Exception as error:
        return type(error).__name__, type(error) is Odd, str(error), getattr(error, "__notes__", [])


def look_around():
    """The commands of all that this process has started, and the addresses of their sockets."""
    commands, addresses = [], set()
    for process in psutil.Process(), *psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            commands.append(" ".join(process.cmdline()))
            addresses |= {end.ip for c in process.net_connections() for end in (c.laddr, c.raddr) if end}
    return commands, addresses


def run_example(*arguments):
    sys.argv[1:] = arguments
    with contextlib.redirect_stdout(out := io.StringIO()):
        runpy.run_path(str(ROOT / "examples/worker_set.py"), run_name="__main__")
    return [line for line in out.getvalue().splitlines() if line.startswith("iteration")]


def set_greeting(index):
    global greeting
    greeting = str(index)


def greeted_cartpole(context):
    env = gym.make("CartPole-v1")
    env.greeting = greeting
    return env


def on_ray(**options):
    return WorkerSet(greeted_cartpole, Noisy, num_workers=1, backend="ray", **options)


def private_cluster():
    """Two sets and the example, whose own set must leave the cluster running."""
    environ, workers = (
        dict(os.environ),
        on_ray(step_timeout=1, max_restarts=0, worker_resources={"CPU": 1000}),
    )
    (worker,) = workers.remote_workers()
    seen["list"] = worker.apply(lambda _, first: [first, 2, 3], 1)
    seen["private"] = look_around()
    seen["lacking"] = error_of(lambda: on_ray(worker_resources={"moon": 1}))
    seen["hung"] = error_of(worker.apply, lambda _: 10**10**10)  # It never lets go of the GIL.
    seen["example"] = [run_example(f"--backend={backend}", "--iterations=3") for backend in ("ray", "local")]
    with on_ray(step_timeout=60, max_restarts=0, worker_init=set_greeting) as mortal:
        seen["init"] = mortal.foreach_env(lambda env: env.greeting)[1][0]
        seen["crashed"] = error_of(mortal.remote_workers()[0].apply, lambda _: os._exit(1))
    with WorkerSet(
        clipped_pendulum, lambda obs: obs[:, :1], num_workers=1, backend="ray", env_processes=1
    ) as fast:
        seen["accelerated"] = fast.stats()["accelerated"]
    seen["league"] = league_across_a_restart("ray")
    started = [process.pid for process in psutil.Process().children(recursive=True)]
    workers.stop()
    seen["private ended"] = not ray.is_initialized() and eventually(lambda: not any(map(is_running, started)))
    seen["environ changes"] = {name for name, _ in environ.items() ^ os.environ.items()}


def make_set(backend, kill_switch, **options):
    def on_step(worker, episode):
        if worker.worker_index == 2 and os.path.exists(kill_switch):
            os.unlink(kill_switch)
            time.sleep(600)

    return WorkerSet(
        lambda context: gym.make("Registered-v0"),
        Noisy,
        num_workers=2,
        backend=backend,
        seed=5,
        envs_per_worker=2,
        fragment_length=40,
        callbacks={"on_episode_step": on_step},
        worker_environ=lambda index: {"WHO": f"w{index}"},
        **options,
    )


def train(workers, kill):
    """Three rounds, in the second of which `kill` ends worker 2 while it is sampling."""
    fragments = workers.sample()
    workers.local_worker().get_policy().weights[:] = [0, 1, 2, 3]
    workers.sync_weights()
    Path("switch").touch()
    fragments += workers.sample(first_ready=True)
    assert eventually(lambda: not os.path.exists("switch"))
    kill()
    return fragments + workers.sample()


def two_nodes():
    gym.register("Registered-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=15)
    switch = os.path.abspath("switch")
    with make_set("local", switch, max_restarts=1) as workers:
        seen["local"] = train(workers, lambda: os.kill(workers.worker_pids[1], 9))

    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}
    with loopback_only(), contextlib.ExitStack() as stack:
        nodes = Nodes(enable_token_auth=False)
        stack.callback(nodes.shutdown)
        head = nodes.add_node(include_dashboard=False, resources={"TPU": 0, "head": 1}, _system_config=quick)
        other = nodes.add_node(resources={"TPU": 0})
        ray.init(nodes.address)
        stack.callback(ray.shutdown)
        # Worker 2 may run anywhere, but at first only the other node has a CPU for it.
        blocker = ray.util.placement_group([{"CPU": 1, "head": 0.5}])
        assert blocker.wait(60)
        needs = {1: {"CPU": 0, "head": 0.5}, 2: {"CPU": 1}}
        with make_set("ray", switch, env_processes=1, worker_resources=needs.get) as workers:
            seen["nodes"] = head.node_id, other.node_id
            seen["before"] = workers.foreach_worker(_node)[1:]
            seen["two nodes"] = look_around()
            pids = workers.worker_pids + [each[0] for each in workers.foreach_env(_pid)[1:]]
            ray.util.remove_placement_group(blocker)
            seen["ray"] = train(workers, lambda: nodes.remove_node(other, allow_graceful=False))
            seen["after"] = workers.foreach_worker(_node)[1:]
            seen["environ"] = workers.foreach_env(lambda _: os.getenv("WHO"))
            seen["error"] = error_of(workers.remote_workers()[0].apply, fail)
            seen["stats"] = workers.stats()
            pids += workers.worker_pids
        seen["processes ended"] = len(set(pids)), eventually(lambda: not any(map(is_running, pids)))
        seen["still connected"] = ray.is_initialized()
        options = {"worker_resources": {"GPU": 1}, "start_timeout": 0.1}
        seen["no room"] = error_of(lambda: make_set("ray", switch, **options))

        with contextlib.closing(Actors(Options())) as orphan:
            ray.shutdown()
            seen["shut down"] = error_of(orphan.share, 1), ray.is_initialized()
        with contextlib.closing(Actors(Options())):  # It finds the cluster as it would after `ray start`.
            seen["joined"] = _node(None)


def _pid(_):
    return os.getpid()


def _node(_):
    return ray.get_runtime_context().get_node_id()


if __name__ == "__main__":
    services.node_ip_address_from_perspective = fail  # What would aim a socket at a public address.
    private_cluster()
    two_nodes()
    Path("seen.pickle").write_bytes(pickle.dumps(seen))
