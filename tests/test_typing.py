"""What mypy makes of a user's script."""

import inspect
import re
import subprocess
import sys
import typing

from shmvec.vector.vector_env import ShmVectorEnv, ShmVectorEnvOptions
from shmvec.workers.options import Options, PoolOptions
from tests.support import ROOT

# Libraries that are slow to analyse, and that no option's type depends on, count as Any.
CONFIG = f"""
[mypy]
mypy_path = {ROOT}
check_untyped_defs = True
ignore_missing_imports = True
no_implicit_reexport = True
follow_imports = silent
# The examples do not annotate their own variables.
disable_error_code = var-annotated, assignment

[mypy-torch.*,stable_baselines3.*,ray.*,numba.*,jax.*,matplotlib.*,rich.*,minari.*,pettingzoo.*,mpe2.*]
follow_imports = skip
[mypy-tianshou.*,skrl.*,rsl_rl.*,tensordict.*]
follow_imports = skip
"""

SCRIPT = """
import gymnasium as gym
import shmvec
from shmvec import Pool, WorkerSet

def make(): return gym.make("CartPole-v1")
def creator(context): return make()
def policy(obs): return obs
fns = [make] * 4

Pool(fns, batch_size=2, autoreset_mode="Disabled", num_workers=None, step_timeout=1, start_timeout=None)
Pool(fns, max_restarts=1, worker_threads=2, pin_workers=True, caller_steps=True, start_method="fork")
Pool(fns, worker_environ={"A": "1"}, worker_init=print, close_timeout=None, restart="env")
Pool(fns, worker_environ=lambda index: {"A": str(index)}, autoreset_mode=Pool(fns).autoreset_mode)
shmvec.ShmVectorEnv(fns, context="spawn", autoreset_mode=gym.vector.AutoresetMode.SAME_STEP, num_workers=2)
shmvec.ShmVecEnv(fns, "fork", num_workers=2)
shmvec.make_vec("Pendulum-v1", 8, vector_kwargs={"num_workers": 2}, g=3.7)
shmvec.make_vec("CartPole-v1", 8, "vector_entry_point", vector_kwargs={"autoreset_mode": "SameStep"})
shmvec.make_vec("CartPole-v1", vectorization_mode=gym.VectorizeMode.ASYNC, vector_kwargs={"context": "fork"})
shmvec.Driver(fns, options={"num_workers": 2}, mode="train")
Pool(shmvec.batched(lambda n: gym.make_vec("CartPole-v1", n), 8))
shmvec.MultiAgentVecEnv(fns, autoreset_mode="NextStep").as_vector_env().alive
shmvec.connect("sim", wait=30, autoreset_mode="SameStep", max_restarts=1, restart="env").single_action_space
shmvec.connect("sim", Pool, batch_size=4).recv()
workers = WorkerSet(creator, policy, num_workers=2, backend="ray", observation_filter="mean_std")
local: shmvec.Worker = workers.local_worker()
remote: list[shmvec.RemoteWorker] = workers.remote_workers()
records: list[shmvec.EpisodeRecord] = workers.finished_episodes()
version: str = shmvec.__version__

shmvec.Pol  # rejected
Pool(fns, num_worker=4)  # rejected
Pool(fns, num_workers="4")  # rejected
Pool(fns, restart="envs")  # rejected
Pool(fns, autoreset_mode="samestep")  # rejected
shmvec.ShmVectorEnv(fns, num_worker=4)  # rejected
shmvec.ShmVecEnv(fns, num_worker=4)  # rejected
shmvec.PlainVecEnv(fns, num_worker=4)  # rejected
shmvec.MultiAgentVecEnv(fns, num_worker=4)  # rejected
shmvec.RolloutCollector(fns, 8, num_worker=4)  # rejected
shmvec.EpisodeSampler(make, policy, num_worker=4)  # rejected
shmvec.ParameterEvaluator(make, num_worker=4)  # rejected
shmvec.make_vec("Pendulum-v1", vector_kwargs={"num_worker": 4})  # rejected
shmvec.make_vec("Pendulum-v1", vector_kwargs={"autoreset_mode": "samestep"})  # rejected
shmvec.make_vec("Pendulum-v1", vectorization_mode="asynch")  # rejected
shmvec.Driver(fns, options={"num_worker": 4})  # rejected
shmvec.Driver(fns, options={"num_workers": "4"})  # rejected
shmvec.connect("sim", num_workers=4)  # rejected
WorkerSet(creator, policy, num_workers=2, backend="rey")  # rejected
WorkerSet(creator, policy, num_workers=2, batch_mode="whole")  # rejected
WorkerSet(creator, policy, num_workers=2, pin_workers=True)  # rejected

class Mine(shmvec.Pool):
    def __init__(self, env_fns, *, colour: str): ...

shmvec.connect("sim", shmvec.Pool, batch_size=4, max_restarts=1).recv()
shmvec.connect("sim", shmvec.Pool, wait=None, batch_size=4).recv()
shmvec.connect("sim", shmvec.RolloutCollector, 32, wait=5, seed=0).collect
shmvec.connect("sim", shmvec.Driver, wait=5, mode="eval").on_step
shmvec.connect("sim", Mine, colour="red").recv()

shmvec.connect("sim", max_restart=1)  # rejected
shmvec.connect("sim", shmvec.Pool, batch_siz=4)  # rejected
shmvec.connect("sim", shmvec.Pool, horizon=4)  # rejected
shmvec.connect("sim", shmvec.Pool, wiat=4)  # rejected
shmvec.connect("sim", shmvec.Pool, wait=5, batch_siz=4)  # rejected
shmvec.connect("sim", shmvec.RolloutCollector, wait=5, horizon="32")  # rejected
"""


def test_the_typed_options_are_those_that_are_parsed():
    assert typing.get_type_hints(PoolOptions).keys() == typing.get_type_hints(Options).keys()


def test_the_typed_vector_kwargs_are_the_keywords_of_the_class():
    keywords = inspect.signature(ShmVectorEnv).parameters.keys() - {"env_fns", "options"}
    assert ShmVectorEnvOptions.__optional_keys__ == keywords | PoolOptions.__optional_keys__


def test_mypy_rejects_mistakes_and_accepts_the_examples(tmp_path):
    (tmp_path / "mypy.ini").write_text(CONFIG)
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "mypy", "script.py", *(ROOT / "examples").glob("*.py")]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    found = set(re.findall(r"^(\S+:\d+): error", done.stdout, re.MULTILINE))
    lines = enumerate(SCRIPT.splitlines(), 1)
    expected = {f"script.py:{number}" for number, line in lines if line.endswith("# rejected")}
    assert found == expected, done.stdout + done.stderr
