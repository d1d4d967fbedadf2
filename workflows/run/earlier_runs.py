"""A stored run keeps its rows. Where today's would differ, its command says so."""

import logging

from reslens.storage import writes
from reslens.storage.database import Database
from reslens.storage.records import RunInfo
from reslens.workflows.job.job import Job
from reslens.workflows.run.earlier_rows import faults_in_rows

_log = logging.getLogger(__name__)


def warn_of_earlier_release(job: Job, stored: RunInfo, database: Database) -> None:
    if stored.grading != job.info.grading:
        _warn_of_earlier_rules(job, stored, database)
    corrected = stored.settings.get("corrections", ())
    faults = [fault for name, fault in job.corrections.items() if name not in corrected]
    faults += faults_in_rows(job, stored, database)
    for fault in faults:
        _log.warning(
            "run %s keeps its rows from an earlier reslens, in which %s; "
            "`reslens delete %s` and this command give today's",
            stored.run_id,
            fault,
            stored.run_id,
        )


def _warn_of_earlier_rules(job: Job, stored: RunInfo, database: Database) -> None:
    """An unfinished run gets the rest of its grades by today's rules, and records both."""
    run_id, today = stored.run_id, str(job.info.grading)
    earlier = str(stored.grading).split(" + ")
    if stored.status != "complete" and today not in earlier:
        with database.writing() as connection:
            writes.set_grading(connection, run_id, " + ".join([*earlier, today]))
    start_again = f"`reslens delete {run_id}` and this command"
    if job.method.new_tokens:
        grade = f"`reslens grade {run_id} --match {job.options.match}`"
        remedy = f"{grade} grades its replies anew, and {start_again} also write them anew"
    else:
        remedy = f"{start_again} give today's"
    _log.warning(
        "run %s keeps grades by the earlier rules %r, and today's are %r; %s",
        run_id,
        stored.grading,
        today,
        remedy,
    )
