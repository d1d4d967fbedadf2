"""`reslens generate` for one prompt, in this process. What is stored is what was just shown."""

from pathlib import Path

from reslens.core.errors import InputError
from reslens.core.options import Options
from reslens.core.terminal import note
from reslens.storage import writes
from reslens.storage.database import Database, run_lock
from reslens.storage.records import ShardRows, StoredRun
from reslens.storage.runs import names_in
from reslens.tasks.models.model_files import locate_model
from reslens.tasks.report.aggregation import aggregate
from reslens.workflows.job.in_process import InProcess, Watcher
from reslens.workflows.job.job_data import one_prompt
from reslens.workflows.job.run_result import RunResult
from reslens.workflows.stored.reports import claim_report, store_aggregate


def generate_and_store(
    model: str,
    prompt: str,
    options: Options,
    db: Path | None,
    watcher: Watcher | None,
) -> tuple[RunResult, StoredRun]:
    if not prompt.strip():
        raise InputError("the prompt is empty")
    database = Database(db)
    files = locate_model(model, options.revision, options.trust_remote_code)
    database.prepare()
    note(f"loading {model}")
    executor = InProcess.load(files, options)
    job = executor.job("generate", one_prompt(prompt), options)
    info = job.info
    page = claim_report(database, info.run_id)
    with run_lock(database, info.run_id):
        run = executor.generate(job, watcher)
        paths = tuple(sorted(executor.replica.engine.paths))
        with database.writing() as connection:
            name = options.name or names_in(connection).get(info.run_id)
            writes.forget_run(connection, info.run_id)
            writes.begin_run(connection, info)
            writes.append_shards(connection, info.run_id, [ShardRows(run.rows, paths)])
        summary = store_aggregate(database, info.run_id, aggregate(run))
    result = RunResult.of(info, "complete", database, summary=summary, report=page)
    return result.named(name), run
