import pytest

from tests.here import run_here
from tests.tiny import save_tiny
from tests.workflows.harness import Bench, rows_of


@pytest.fixture(scope="session")
def shared_bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("bench"))


@pytest.fixture(scope="session")
def unbroken(shared_bench):
    """The rows that the bench's weights and prompts give in this process, without Ray."""
    path = shared_bench.folder / "unbroken.duckdb"
    run_here(save_tiny(shared_bench.folder / "plain"), shared_bench.data, path)
    return rows_of(path)


@pytest.fixture
def bench(shared_bench):
    shared_bench.reset()
    yield shared_bench
    shared_bench.stop_all()
