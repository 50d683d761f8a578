import re

from tests.cluster.isolation import ray_environ
from tests.support import ROOT, run_script


def train(folder, *arguments, **kwargs):
    source = f"sys.argv[1:] = {list(arguments)}\n" + (ROOT / "examples/worker_set.py").read_text()
    return re.findall(r"^(?:iteration.*|solved)$", run_script(source, folder, **kwargs), re.MULTILINE)


def test_it_solves_cartpole_and_ray_gives_the_same_numbers(tmp_path):
    local = train(tmp_path)
    returns = [float(line.split()[-1]) for line in local[:-1]]
    assert returns[0] < 50 and returns[-1] >= 475 and local[-1] == "solved"
    with ray_environ() as environ:
        assert train(tmp_path, "--backend=ray", "--iterations=3", env=environ) == local[:3]
