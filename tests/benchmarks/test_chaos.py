import json
import subprocess
import sys

from tests.support import ROOT


def test_a_short_chaos_run():
    command = [sys.executable, "-m", "benchmarks.chaos", "--faults", "45"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    counts = json.loads(done.stdout)
    assert min(counts[name] for name in ("kill", "stop", "interrupt", "restarts", "rows checked")) > 0
