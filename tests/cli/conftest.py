from functools import partial

import pytest

from shmvec.bench import host


@pytest.fixture
def forked_hosts(monkeypatch):
    """Hosts are still processes of their own, but need not load Python, numpy and Gymnasium again."""
    monkeypatch.setattr(host, "Child", partial(host.Child, start_method="fork"))
