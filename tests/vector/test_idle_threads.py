"""torch's idle OpenMP threads leave the cores to the workers, and no result changes."""

import json
import os

from tests.support import run_script

SCRIPT = """
import hashlib, json, os, signal, time
import numpy as np, psutil, torch
import shmvec
from tests.support import Counter

torch.set_num_threads(len(os.sched_getaffinity(0)) + 1)
fns = [lambda: Counter(on_step=lambda env: time.sleep(0.0001 * os.cpu_count()))] * 2
actions = np.zeros(2, int)

def team_ends(step, digest=None):
    '''Whether, in the end, a step leaves fewer threads than the matrix product before it.'''
    torch.manual_seed(0)
    x, me = torch.randn(256, 256), psutil.Process()
    for _ in range(70):
        x = torch.tanh(x @ x / x.square().sum().sqrt() * 20)
        before = me.num_threads()
        step()
    if digest is not None:
        digest.update(x.numpy().tobytes())
    return me.num_threads() < before

with shmvec.Pool(fns, num_workers=1) as pool:
    pool.reset()
    digest = hashlib.sha256()
    found = {"step": team_ends(lambda: pool.step(actions), digest), "digest": digest.hexdigest()}
    found["send"] = team_ends(lambda: (pool.send(actions), pool.recv()))
    torch.set_flush_denormal(True)
    found["flushing"] = team_ends(lambda: pool.step(actions))
    torch.set_flush_denormal(False)

# This child has the record of a team, but not its threads.
if (child := os.fork()) == 0:
    signal.alarm(60)
    with shmvec.Pool(fns, num_workers=1) as pool:
        pool.reset()
        for _ in range(70):
            pool.step(actions)
    os._exit(0)
found["child"] = psutil.Process(child).wait()
print(json.dumps(found))
"""


def test_the_team_ends_before_a_step_unless_that_could_change_anything(tmp_path):
    found = json.loads(run_script(SCRIPT, tmp_path))
    untouched = json.loads(run_script(SCRIPT, tmp_path, env=os.environ | {"OMP_WAIT_POLICY": "passive"}))
    assert untouched == {
        "step": False,
        "send": False,
        "flushing": False,
        "child": 0,
        "digest": found["digest"],
    }
    assert found == untouched | {"step": True, "send": True}
