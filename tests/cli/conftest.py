from functools import partial

import pytest

from shmvec.bench import host


@pytest.fixture
def forked_hosts(monkeypatch):
    """Hosts are still processes of their own, but need not load Python, numpy and Gymnasium again."""
    monkeypatch.setattr(host, "Options", partial(host.Options, start_method="fork"))
