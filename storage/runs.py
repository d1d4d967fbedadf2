"""Finding and listing runs. It needs no Arrow, so the commands that use it start at once."""

import json
from typing import Any

from reslens.core.errors import InputError
from reslens.storage.database import Connection

_DONE = """SELECT run_id, example_id FROM {0}.stored_predictions
           UNION ALL SELECT run_id, example_id FROM {0}.stored_skipped"""


def done_query(catalog: str = "results") -> str:
    """Every example that is accounted for, with its run."""
    return _DONE.format(catalog)


def list_runs(connection: Connection) -> list[dict[str, Any]]:
    """The `runs` view, oldest first, with the number of examples `done`."""
    cursor = connection.execute(
        f"""SELECT runs.*, coalesce(done, 0) AS done FROM runs LEFT JOIN (
                SELECT run_id, count(*) AS done FROM ({done_query()}) GROUP BY run_id
            ) USING (run_id) JOIN (
                SELECT run_id, row_number() OVER () AS place FROM stored_runs
            ) USING (run_id)
            ORDER BY started_at, place"""
    )
    names = [column[0] for column in cursor.description]
    runs = [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]
    for run in runs:
        for name in ("settings", "versions", "summary"):
            if run[name]:
                run[name] = json.loads(run[name])
    return runs


def find_runs(connection: Connection, given: list[str]) -> list[str]:
    """Full ids for ids or their unique beginnings."""
    known = [row[0] for row in connection.execute("SELECT run_id FROM stored_runs").fetchall()]
    run_ids = []
    for start in given:
        matches = [run_id for run_id in known if start and run_id.startswith(start)]
        if len(matches) != 1:
            problem = f"could be {' or '.join(matches)}" if matches else "is not in the database"
            raise InputError(f"run {start!r} {problem}; `reslens runs` lists them")
        run_ids += matches
    return list(dict.fromkeys(run_ids))
