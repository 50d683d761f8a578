import runpy
import sys

import pytest
import torch

from tests.support import ROOT


@pytest.fixture(autouse=True)
def torch_as_it_was():
    threads = torch.get_num_threads()
    with torch.random.fork_rng():
        yield
    torch.set_num_threads(threads)


@pytest.fixture
def example(capsys, monkeypatch):
    """Runs an example as the main module, and returns what it printed. This process has its imports."""

    def run(name):
        monkeypatch.setattr(sys, "argv", [name])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run
