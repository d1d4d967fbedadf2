"""A stored run's hidden states."""

import logging

from reslens.core.errors import InputError
from reslens.storage.database import Database
from reslens.storage.reads import read_entry, read_table
from reslens.storage.runs import find_runs
from reslens.tasks.signals.hidden_states import States, states_of

_log = logging.getLogger(__name__)


def read_states(database: Database, given: str) -> States:
    with database.reading() as connection:
        (run_id,) = find_runs(connection, [given])
        entry = read_entry(connection, run_id) or {}
        predictions = read_table(connection, run_id, "predictions")
        states = read_table(connection, run_id, "states")
    if not len(states):
        remedy = "" if entry["settings"].get("probe") else "; run its command with --probe"
        raise InputError(f"run {run_id} has stored no hidden states{remedy}")
    if entry["status"] != "complete":
        _log.warning("run %s is %s, so these are only its states so far", run_id, entry["status"])
    return states_of(predictions, states)
