"""One process at a time for each run. The system frees the lock when its holder dies."""

from collections.abc import Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout

from reslens.core.errors import ReslensError
from reslens.storage.database import Database


@contextmanager
def run_lock(database: Database, run_id: str) -> Iterator[None]:
    lock = FileLock(database.lock_folder / database.checked_id(run_id))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise ReslensError(
            f"run {run_id} is already being written to {database.path} by another process"
        ) from None
    except OSError as error:
        raise ReslensError(f"cannot write beside {database.path}: {error.strerror}") from error
    try:
        yield
    finally:
        lock.release()
