import os

import pytest
from fixtures.builder import Root
from fixtures.hosts import HOSTS, TWO_SOCKETS, hgx
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# The tests may themselves run under a launcher or with a site's settings.
for name in list(os.environ):
    if name.startswith(("HWDETECT_", "SLURM_", "OMPI_", "LOCAL_", "GCE_", "CUDA_")) and "_TEST_" not in name:
        del os.environ[name]
os.environ.update(HWDETECT_DEBUG="1", COLUMNS="80", JAX_PLATFORMS="cpu")


@pytest.fixture(scope="session")
def named(tmp_path_factory):
    """A named host's folder. It is shared, so a test must not change it."""
    built = {}

    def lay_out(name):
        if name not in built:
            built[name] = HOSTS[name](tmp_path_factory.mktemp(name)).path
        return built[name]

    return lay_out


@pytest.fixture(scope="session")
def eight(tmp_path_factory):
    """Eight H100s on two nodes of eight cores. It is shared too."""
    return hgx(tmp_path_factory.mktemp("eight")).path


@pytest.fixture
def board(tmp_path):
    """The same, for a test to change."""
    return hgx(tmp_path / "root")


@pytest.fixture
def root(tmp_path):
    """Two sockets and no devices."""
    return Root(tmp_path / "root", TWO_SOCKETS)
