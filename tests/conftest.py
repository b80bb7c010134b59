import os

import pytest


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Every test has a per-user store of its own."""
    monkeypatch.setenv("AUTOTUNE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("AUTOTUNE_LOGS", raising=False)
    return tmp_path / "home"


@pytest.fixture(scope="session", autouse=True)
def compiler_cache(tmp_path_factory):
    """Keep the tests' kernels out of the user's cache."""
    os.environ.setdefault("POCL_CACHE_DIR", str(tmp_path_factory.mktemp("pocl")))
