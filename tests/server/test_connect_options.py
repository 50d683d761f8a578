"""The keywords of `connect`, for mypy and when it runs."""

import inspect
import re
import subprocess
import sys

import pytest

import shmvec
from shmvec.server.connect import OtherClassOptions
from tests.test_typing import CONFIG

SCRIPT = """
import shmvec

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


def test_mypy_rejects_misspelt_keywords(tmp_path):
    (tmp_path / "mypy.ini").write_text(CONFIG)
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    found = {int(line) for line in re.findall(r"^script.py:(\d+): error", done.stdout, re.MULTILINE)}
    expected = {number for number, line in enumerate(SCRIPT.splitlines(), 1) if line.endswith("# rejected")}
    assert found == expected, done.stdout + done.stderr


@pytest.mark.parametrize(
    "name", ["ShmVectorEnv", "Pool", "PlainVecEnv", "RolloutCollector", "MultiAgentVecEnv"]
)
def test_each_keyword_of_a_class_is_typed(name):
    keywords = set(inspect.signature(getattr(shmvec, name)).parameters) - {
        "env_fns",
        "options",
        "max_concurrency",
    }
    assert keywords <= OtherClassOptions.__optional_keys__


def test_context_is_refused_only_where_it_is_a_start_method(walk):
    with pytest.raises(shmvec.UsageError, match="context cannot be chosen"):
        shmvec.connect("walk", context="fork")
    with shmvec.connect("walk", shmvec.RolloutCollector, 3, context=True) as collector:
        assert collector.collect(lambda obs, context: [0] * 4).rewards.shape == (3, 4)
