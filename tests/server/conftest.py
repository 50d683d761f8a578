import pytest

from shmvec.server.folder import VARIABLE
from tests.server.support import serving


@pytest.fixture(autouse=True, scope="package")
def sockets(tmp_path_factory):
    """No test sees the user's own servers. The path is longer than a socket's may be."""
    folder = tmp_path_factory.mktemp("sockets") / ("deep" * 30)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(VARIABLE, str(folder))
        yield folder


@pytest.fixture(scope="package")
def walk(sockets, tmp_path_factory):
    """A server named "walk", with four envs in two workers. Its log and counters hold earlier tests too."""
    with serving(tmp_path_factory.mktemp("walk"), "walk", "--drain-timeout", "2", workers=2) as server:
        yield server
