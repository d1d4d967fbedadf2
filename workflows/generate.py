"""One prompt, generated in this process and stored like any run."""

import logging

from reslens.core.options import Settings
from reslens.storage import writes
from reslens.storage.database import Database, run_lock
from reslens.storage.records import ShardRows, StoredRun
from reslens.tasks.detector.detector import Detector, check_detector
from reslens.tasks.report.aggregation import aggregate
from reslens.workflows.local import InProcessModel, Watcher
from reslens.workflows.reports import report_page, store_aggregate
from reslens.workflows.result import RunResult

_log = logging.getLogger(__name__)


def generate_one(
    model: InProcessModel,
    prompt: str,
    settings: Settings,
    database: Database,
    detector: Detector | None,
    watch: Watcher | None,
) -> tuple[RunResult, StoredRun]:
    info = model.describe(prompt, settings)
    check_detector(detector, info, _log.warning)
    with run_lock(database, info.run_id):
        run = model.generate(prompt, settings, detector, watch)
        paths = tuple(sorted(model.replica.engine.paths))
        with database.writing() as connection:
            writes.forget_run(connection, info.run_id)  # what is stored is what was just shown
            writes.begin_run(connection, info)
            writes.append_shards(connection, info.run_id, [ShardRows(run.rows, paths)])
        summary = store_aggregate(database, info.run_id, aggregate(run))
    page = report_page(database, info.run_id)
    result = RunResult(
        info.run_id, info.model, info.dataset, "complete", database.path, summary, page
    )
    return result, run
