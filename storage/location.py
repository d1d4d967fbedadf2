"""Where the database is when the user does not say."""

import os
import re
from pathlib import Path

from reslens.core.errors import InputError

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
