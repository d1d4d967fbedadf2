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


# A test that uses one of these needs Ray, a browser or a download.
_SLOW_FIXTURES = {"shared_bench", "on_ray", "browser", "hub_model"}
# These go first, so that neither process is left with one at the end.
_SLOWEST_FILES = {"test_faults.py", "test_cluster.py", "test_main_job.py", "test_tour.py"}


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="no Ray, browser or download")


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: item.path.name not in _SLOWEST_FILES)
    if config.getoption("--quick"):
        config.hook.pytest_deselected(items=[item for item in items if not _is_quick(item)])
        items[:] = filter(_is_quick, items)


def _is_quick(item):
    return not item.get_closest_marker("slow") and _SLOW_FIXTURES.isdisjoint(item.fixturenames)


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
