"""These tests run inside the test bed, which `make test-cluster` brings up around them."""

import os

import pytest

from tests.workflows.conftest import bench, shared_bench, unbroken  # noqa: F401

collect_ignore_glob = [] if "TESTBED" in os.environ else ["test_*.py"]


@pytest.fixture
def db(tmp_path):
    return tmp_path / "results.duckdb"
