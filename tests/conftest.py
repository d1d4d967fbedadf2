import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Set before any test imports a library that reads them.
_scratch = tempfile.TemporaryDirectory(prefix="reslens-tests-")
os.environ["RESLENS_CACHE"] = f"{_scratch.name}/cache"
os.environ["HF_MODULES_CACHE"] = f"{_scratch.name}/modules"
# Test processes share the cores, so a thread that spins while it waits takes another's time.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
os.environ["OPENBLAS_THREAD_TIMEOUT"] = "4"
for _name in ("RESLENS_DB", "RAY_ADDRESS", "NO_COLOR", "FORCE_COLOR", "PYTHONDONTWRITEBYTECODE"):
    os.environ.pop(_name, None)


def pytest_collection_modifyitems(items):
    """The slowest files first, so that neither process is left with one at the end."""
    slowest = ("test_faults.py", "test_cluster.py", "test_main_job.py", "test_released.py")
    items.sort(key=lambda item: item.path.name not in (*slowest, "test_tour.py"))


def pytest_unconfigure():
    _scratch.cleanup()


@pytest.fixture(scope="session")
def hub_model():
    """Gives a hub id back once its files are in the cache."""
    from huggingface_hub import snapshot_download

    def fetched(name):
        wanted = ["*.json", "*.txt", "*.jinja", "model.safetensors"]
        snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"])
        return name

    return fetched


@pytest.fixture(scope="session")
def shared_data():
    """The reference values and public data sets, which are not in the repository."""
    if not (folder := os.environ.get("RESLENS_SHARED_DIR")):
        pytest.skip("RESLENS_SHARED_DIR does not name the folder with the reference data")
    return Path(folder)
