"""Finding the database, and opening it briefly.

DuckDB allows one writing process or many reading ones, never both. So nothing here keeps the file
open between steps, and whoever finds it taken waits and says so.
"""

import logging
import os
import re
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import duckdb

from reslens.core.errors import InputError, ReslensError, first_line
from reslens.core.files import replacing
from reslens.storage import schema
from reslens.storage.schema import literal

Connection = duckdb.DuckDBPyConnection

_log = logging.getLogger(__name__)
_RETRY_SECONDS = 0.02
_NOTICE_SECONDS = 3
_READER_PATIENCE_SECONDS = 120
# File locks do not keep apart the threads of one process.
_one_at_a_time = threading.RLock()
_HEADER_BYTES = 3 * 4096
_DAMAGE = re.compile(
    "Corrupt database file|Could not read (enough|all) bytes|^(Serialization|Data Corruption) Error"
)
_RAY_SESSION = re.compile(r"session_\d{4}-\d\d-\d\d_[\d_-]+")


def database_path(given: str | os.PathLike[str] | None) -> Path:
    """`given`, `$RESLENS_DB` or results/results.duckdb, but never in Ray's temporary folder."""
    chosen = given or os.environ.get("RESLENS_DB")
    path = Path(chosen or "results/results.duckdb").expanduser().absolute()
    if not any(_RAY_SESSION.fullmatch(part) for part in path.resolve().parts):
        return path
    if chosen:
        raise InputError(
            f"{chosen} is inside Ray's temporary folder and would be lost with the job; "
            "give --db an absolute path on durable storage"
        )
    return Path.home() / "reslens" / "results" / "results.duckdb"


class Database:
    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self.path = database_path(path)
        self.stop_waiting = threading.Event()

    @property
    def lock_folder(self) -> Path:
        real = self.path.resolve()
        return real.with_name(f".{real.name}.locks")

    def checked_id(self, run_id: str) -> str:
        """An id names a lock and a report's folder, and the file may be somebody else's."""
        if not re.fullmatch("[0-9a-f]{12}", run_id):
            raise InputError(f"{self.path} holds a run id that reslens did not make: {run_id!r}")
        return run_id

    @property
    def awaited(self) -> bool:
        """Whether a process has been waiting to write for some seconds, and still is."""
        with suppress(OSError):
            return time.time() - (self.lock_folder / "waiting").stat().st_mtime < 1
        return False

    def prepare(self) -> None:
        """Create the file if need be, and make sure that this release can write to it."""
        from filelock import FileLock

        if self.path.is_dir():
            raise InputError(f"{self.path} is a folder; --db takes a file, such as results.duckdb")
        self._check_name()
        try:
            self.lock_folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.lock_folder / "create"):
                if not self.path.exists() or self.path.stat().st_size == 0:
                    self._create()
        except (OSError, duckdb.Error) as error:
            cause = getattr(error, "strerror", None) or first_line(error)
            raise InputError(f"cannot write the database {self.path}: {cause}") from error
        if not os.access(self.path, os.W_OK):
            raise InputError(f"cannot write the database {self.path}: it is read-only")
        with self.reading(patience=None):
            pass

    @contextmanager
    def reading(self, patience: float | None = _READER_PATIENCE_SECONDS) -> Iterator[Connection]:
        """In the current format, whichever the file has. The file is never changed."""
        with _one_at_a_time, self._naming_damage(), _connect() as connection:
            self._attach_to_read(connection, "results", patience)
            connection.execute("USE results")
            yield connection

    @contextmanager
    def writing(
        self, patience: float | None = None, other: "Database | None" = None
    ) -> Iterator[Connection]:
        """One transaction, which can also read the catalog `other`.

        Open the file for reading first: that refuses a newer one untouched.
        """
        self._check_name()
        try:
            with _one_at_a_time, self._naming_damage(), _connect() as connection:
                if other:
                    other._attach_to_read(connection, "other", _READER_PATIENCE_SECONDS)
                self._attach(connection, "results", write=True, patience=patience)
                connection.execute("USE results")
                version = self._format(connection, "results")
                if version < len(schema.MIGRATIONS):
                    schema.migrate(connection, version)
                connection.begin()
                yield connection
                connection.commit()
        except (duckdb.IOException, duckdb.TransactionException, duckdb.FatalException) as error:
            raise ReslensError(
                f"cannot write to {self.path}: {first_line(error)}\n"
                "What was stored before is whole. If the disk is full, make room and run again."
            ) from error

    def _check_name(self) -> None:
        # DuckDB takes what follows a ? for a URL's query when it names its log.
        if "?" in str(self.path.parent) or "?" in str(self.path.resolve().parent):
            raise InputError(f"DuckDB cannot write {self.path}: a folder's name holds a ?")

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except duckdb.Error as error:
            if is_damage(error):
                raise self._damaged(first_line(error)) from error
            raise

    def _damaged(self, cause: str) -> InputError:
        return InputError(f"{self.path} is damaged, as by a copy that did not finish: {cause}")

    def _check_length(self, connection: Connection, catalog: str) -> None:
        """Blocks are read when they are needed, so a query could succeed on a file that is cut."""
        if Path(f"{self.path.resolve()}.wal").exists():  # its blocks may not be in the file yet
            return
        sizes = "SELECT total_blocks, block_size FROM pragma_database_size() WHERE database_name = "
        ((n_blocks, block_bytes),) = connection.execute(sizes + literal(catalog)).fetchall()
        size = self.path.stat().st_size
        if size >= _HEADER_BYTES + n_blocks * block_bytes:
            return
        # DuckDB itself cuts free blocks off the end.
        needed = _HEADER_BYTES + (_last_used_block(connection, catalog) + 1) * block_bytes
        if size < needed:
            raise self._damaged(f"it has {size:,} of at least {needed:,} bytes")

    def _format(self, connection: Connection, catalog: str) -> int:
        self._check_length(connection, catalog)
        version = schema.format_version(connection, catalog)
        if version is None:
            raise InputError(f"{self.path} is a DuckDB file, but not one that reslens made")
        if version > len(schema.MIGRATIONS):
            raise InputError(
                f"{self.path} has format {version}, from a newer reslens; this one reads up to "
                f"format {len(schema.MIGRATIONS)}. Upgrade reslens, or choose another --db"
            )
        return version

    def _attach_to_read(self, connection: Connection, catalog: str, patience: float | None) -> None:
        self._attach(connection, catalog, write=False, patience=patience)
        if self._format(connection, catalog) < len(schema.MIGRATIONS):
            connection.execute(f"DETACH {catalog}")
            self._attach(connection, "older", write=False, patience=patience)
            schema.show_migrated(connection, "older", catalog)

    def _attach(
        self, connection: Connection, catalog: str, write: bool, patience: float | None
    ) -> None:
        if not self.path.is_file():
            raise InputError(f"there is no database at {self.path}; give --db, or run first")
        started = time.monotonic()
        has_warned = False
        while True:
            try:
                _attach(connection, self.path, catalog, "READ_WRITE" if write else "READ_ONLY")
                return
            except duckdb.Error as error:
                holder = self._holder(error)
            waited = time.monotonic() - started
            if self.stop_waiting.is_set() or (patience is not None and waited > patience):
                raise ReslensError(f"{self.path} is held open by {holder}; close it there")
            if waited > _NOTICE_SECONDS and not has_warned:
                has_warned = True
                _log.warning(
                    "waiting for %s, which %s holds open; work goes on once it is closed there",
                    self.path,
                    holder,
                )
            if write and has_warned:
                with suppress(OSError):
                    (self.lock_folder / "waiting").touch()
            time.sleep(_RETRY_SECONDS)

    def _holder(self, error: duckdb.Error) -> str:
        """Who has the lock. Raises if the error is of another kind."""
        message = str(error)
        if "Could not set lock" in message:
            holder = re.search(r"held in (.+? \(PID \d+\))", message)
            return holder[1] if holder else "another process"
        if "file handle conflict" in message or "already attached" in message:
            raise ReslensError(f"{self.path} is open in this process; close that connection first")
        if is_damage(error):
            raise self._damaged(first_line(error)) from error
        raise InputError(f"cannot open {self.path}: {first_line(error)}") from error

    def _create(self) -> None:
        with replacing(self.path) as scratch, _connect() as connection:
            _attach(connection, scratch, "results", "STORAGE_VERSION 'v1.0.0'")
            connection.execute("USE results")
            schema.migrate(connection, 0)
            connection.execute("CHECKPOINT")


@contextmanager
def run_lock(database: Database, run_id: str) -> Iterator[None]:
    """One process at a time for each run. The system frees the lock when its holder dies."""
    from filelock import FileLock, Timeout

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


def is_damage(error: Exception) -> bool:
    return bool(_DAMAGE.search(str(error)))


def _connect() -> Connection:
    spill = Path(tempfile.gettempdir()) / f"reslens-spill-{os.getpid()}"
    connection = duckdb.connect(
        config={"autoinstall_known_extensions": False, "temp_directory": str(spill)}
    )
    # Refused in a Jupyter kernel without ipywidgets, where there is no bar to turn off.
    with suppress(duckdb.InvalidInputException):
        connection.execute("SET enable_progress_bar = false")
    # With this step, DuckDB 2.0.1 loses a LIMIT over a LEFT JOIN to no rows. 1.4 has no such step.
    with suppress(duckdb.ParserException):
        connection.execute("SET disabled_optimizers = 'projection_pullup'")
    return connection


def _attach(connection: Connection, path: Path, catalog: str, option: str) -> None:
    # With the type named, a file that ends in .csv is not taken for a table to view.
    connection.execute(f"ATTACH {literal(str(path))} AS {catalog} (TYPE duckdb, {option})")


def _last_used_block(connection: Connection, catalog: str) -> int:
    names = "SELECT table_name FROM duckdb_tables() WHERE database_name = " + literal(catalog)
    blocks = [f"SELECT block_id FROM pragma_metadata_info({literal(catalog)})"]
    for (table,) in connection.execute(names).fetchall():
        blocks.append(f"SELECT block_id FROM pragma_storage_info({literal(f'{catalog}.{table}')})")
    highest = f"SELECT max(block_id) FROM ({' UNION '.join(blocks)})"
    return int(connection.execute(highest).fetchall()[0][0])
