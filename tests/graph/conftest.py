import pytest

from autotune import disk_cache
from tests.graph import guards


@pytest.fixture(autouse=True)
def guard_zones(monkeypatch):
    guards.install(monkeypatch)


@pytest.fixture(scope="session")
def kernel_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture
def shared_kernels(home, kernel_folder):
    """Tests that compile the same model need not each wait for the compiler."""
    (home / "cache").mkdir(parents=True)
    (home / "cache" / disk_cache.KERNELS.folder).symlink_to(kernel_folder)
