import os
import tempfile
from contextlib import ExitStack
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
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # for replicas, which set their own number
for _name in ("RESLENS_DB", "RAY_ADDRESS", "NO_COLOR", "FORCE_COLOR", "PYTHONDONTWRITEBYTECODE"):
    os.environ.pop(_name, None)


# A test that uses one of these needs Ray, a browser or a download.
_SLOW_FIXTURES = {"shared_bench", "on_ray", "browser", "hub_model"}
# These go first, so that neither process is left with one at the end.
_SLOWEST_FILES = {"test_faults.py", "test_cluster.py", "test_main_job.py", "test_tour.py"}
_shared_ray = ExitStack()
_draws = True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Drawing is slow, so in this process figures are blank unless a test has the mark `draws`."""
    global _draws
    _draws = item.get_closest_marker("draws") is not None
    return (yield)


def pytest_configure():
    from reslens.tasks.report.figures import canvas

    def render(name, *arguments, really=canvas.render):
        if _draws:
            return really(name, *arguments)
        signature = f"/Creator (reslens {name})".encode()
        return {f"{name}.png": signature, f"{name}.pdf": signature}

    canvas.render = render


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="no Ray, browser or download")


def pytest_collection_modifyitems(config, items):
    """A group stays in one process: the tests on the shared Ray, and the rest of each file."""
    items.sort(key=lambda item: (not _is_on_ray(item), item.path.name not in _SLOWEST_FILES))
    for item in items:
        item.add_marker(pytest.mark.xdist_group("on_ray" if _is_on_ray(item) else item.path.stem))
    if config.getoption("--quick"):
        config.hook.pytest_deselected(items=[item for item in items if not _is_quick(item)])
        items[:] = filter(_is_quick, items)


def _is_quick(item):
    return not item.get_closest_marker("slow") and _SLOW_FIXTURES.isdisjoint(item.fixturenames)


def _is_on_ray(item):
    return "on_ray" in item.fixturenames


def pytest_runtest_teardown(nextitem):
    """Any other test would join the shared Ray, if it were still there."""
    if nextitem is None or not _is_on_ray(nextitem):
        _shared_ray.close()


def pytest_unconfigure():
    _shared_ray.close()
    _scratch.cleanup()


@pytest.fixture(scope="module")
def on_ray():
    """One Ray of three CPUs for all tests that ask. A run or command in this process joins it."""
    import ray

    from reslens.workflows.cluster.hardware import Node
    from reslens.workflows.cluster.local_ray import local_ray

    if not ray.is_initialized():
        _shared_ray.enter_context(local_ray(Node(cpus=3), verbose=False, logging_level="ERROR"))


@pytest.fixture(scope="session")
def hub_model():
    """Gives a hub id back once its files are in the cache."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    def fetched(name):
        wanted = ["*.json", "*.txt", "*.jinja", "model.safetensors"]
        try:
            snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"])
        except LocalEntryNotFoundError:  # it is not cached, and the hub is out of reach
            if os.environ.get("CI"):
                raise
            pytest.skip(f"{name} cannot be downloaded, as there is no network")
        return name

    return fetched


@pytest.fixture(scope="session")
def shared_data():
    """The reference values and public data sets, which are not in the repository."""
    if not (folder := os.environ.get("RESLENS_SHARED_DIR")):
        pytest.skip("RESLENS_SHARED_DIR does not name the folder with the reference data")
    return Path(folder)
