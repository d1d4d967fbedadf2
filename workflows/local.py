"""The same job in this process, on one replica and without Ray."""

import hashlib
import json
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import pyarrow as pa

from reslens.core.errors import InputError, ReslensError
from reslens.core.options import Options
from reslens.core.terminal import note
from reslens.storage.records import EXAMPLES, Rows, ShardRows, StoredRun, table_of
from reslens.tasks.data.conversations import read_conversation
from reslens.tasks.data.examples import group_of
from reslens.tasks.data.values import CellError
from reslens.tasks.detector.detector import (
    Detector,
    DetectorLike,
    as_detector,
    check_detector,
)
from reslens.tasks.models.facts import checkpoint_dtype, facts_of, model_facts
from reslens.tasks.models.model_files import ModelFiles, locate_model
from reslens.tasks.prompts.sharding import Shard, Sharded, make_shards
from reslens.tasks.report.aggregation import Aggregated, aggregate
from reslens.workflows.job import Data, Job, Model, Workload
from reslens.workflows.preparation import lens_for, make_job

if TYPE_CHECKING:
    from reslens.workflows.result import RunResult

T = TypeVar("T")
_log = logging.getLogger(__name__)


class Watcher(Protocol):
    def begin(self, job: Job, end_tokens: set[int]) -> None: ...

    def show(self, tokens: pa.Table, detections: pa.Table) -> None:
        """Gets each few tokens' rows, and what the detector says of them."""


class InProcess:
    replicas = 1

    def __init__(self, files: ModelFiles, model: Any, tokenizer: Any, options: Options) -> None:
        from reslens.tasks.lens.fitted import load_lens
        from reslens.tasks.methods.replica import Replica
        from reslens.tasks.models.loading import naming

        with naming(files.name):
            self.replica = Replica(model, tokenizer, options.work_bytes)
        engine, facts = self.replica.engine, facts_of(model, tokenizer)
        lens = lens_for(options, files, facts)
        self.model, self._options = Model(files, facts, tokenizer, lens), options
        engine.fitted = load_lens(lens, engine) if lens else None

    @staticmethod
    def load(files: ModelFiles, options: Options) -> "InProcess":
        from reslens.tasks.models import loading
        from reslens.tasks.models.devices import pick_device

        if options.lens is not None:  # refused before the weights load
            lens_for(options, files, model_facts(files))
        device, config = pick_device(options.device), loading.load_config(files)
        dtype = options.dtype or ("float32" if device == "cpu" else checkpoint_dtype(config))
        tokenizer = loading.load_tokenizer(files)
        return InProcess(files, loading.load_model(files, dtype, device), tokenizer, options)

    def job(self, kind: str, data: Data, options: Options) -> Job:
        dtype: Any = self.model.facts.dtype
        loaded = self._options.changed("trust_remote_code", "lens")
        return make_job(kind, self.model, data, replace(options, dtype=dtype, **loaded))

    def start(self, job: Workload) -> None:
        """The model is loaded already."""

    def shard(self, job: Job) -> Sharded:
        return make_shards(job.data.table, job.encoder, job.options.shard_tokens or math.inf)

    def map(
        self,
        job: Workload,
        task: Callable[[Any, Any], T],
        shards: Sequence[Any],
        keep: bool = False,
    ) -> Iterator[list[T]]:
        try:
            yield from ([task(self.replica, shard)] for shard in shards)
        finally:
            self.replica.forget_preamble()  # the caller may change the model next

    def aggregate(self, run: StoredRun, detector: Detector | None) -> Aggregated:
        return aggregate(run, detector)

    def collect(self, job: Job) -> Rows:
        """All of a job's rows, with no database."""
        sharded = self.shard(job)
        parts = [done.rows for (done,) in self.map(job, job.method, sharded.shards)]
        return Rows.concat([Rows(skipped=sharded.skipped), *parts])

    def generate(
        self, job: Job, detector: Detector | None, watcher: Watcher | None = None
    ) -> StoredRun:
        """The job's one text."""
        info, sharded = replace(job.info, status="complete"), self.shard(job)
        if not sharded.shards:
            raise InputError(f"cannot generate: {sharded.skipped['reason'][0]}")

        def detected(rows: Rows) -> StoredRun:
            return StoredRun(info, rows, *([detector.score_tokens(rows)] if detector else []))

        def score(replica: Any, shard: Shard) -> Rows:
            if not watcher:
                return job.method(replica, shard).rows
            watcher.begin(job, replica.end_tokens)
            return job.method(
                replica, shard, lambda new: watcher.show(new.tokens, detected(new).detections)
            ).rows

        ((rows,),) = self.map(job, score, sharded.shards)
        if len(rows.skipped):
            raise ReslensError(f"cannot generate: {rows.skipped['reason'][0]}")
        return detected(rows)


def example_of(prompt: Any) -> dict[str, Any]:
    """A text, or a conversation, whose closing assistant turn is a given response."""
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if not isinstance(prompt, list | tuple) or not all(isinstance(t, Mapping) for t in prompt):
        raise InputError("a prompt must be a string, or a list of {role, content} messages")
    try:
        turns, response = read_conversation([dict(turn) for turn in prompt], "messages")
    except CellError as error:
        raise InputError(str(error)) from None
    asked = next(turn["content"] for turn in reversed(turns) if turn["role"] == "user")
    messages = json.dumps(turns, ensure_ascii=False, separators=(",", ":"))
    return {"prompt": asked, "messages": messages, "response": response}


def data_of(rows: Sequence[Mapping[str, Any]]) -> Data:
    """Examples that a program gives, exactly as they are."""
    blank = {"answers": [], "choices": [], "extra": "{}"}
    try:
        groups = [group_of(row["prompt"], row.get("messages")) for row in rows]
        filled = (blank | {"example_id": n, "group_id": groups[n], **r} for n, r in enumerate(rows))
        return Data("prompt", table_of(EXAMPLES, filled), "")
    except (UnicodeEncodeError, pa.ArrowException) as error:
        raise InputError("prompts and answers must be strings of valid Unicode") from error


def one_prompt(prompt: str, messages: str | None = None) -> Data:
    digest = hashlib.sha256((messages or prompt).encode(errors="replace")).hexdigest()
    data = data_of([{"prompt": prompt, "messages": messages}])
    return replace(data, digest=digest, argument=prompt)


def generate_and_store(
    model: str,
    prompt: str,
    options: Options,
    db: os.PathLike[str] | None,
    given: DetectorLike,
    watcher: Watcher | None,
) -> tuple["RunResult", StoredRun]:
    """`reslens generate` for one prompt. What is stored is what was just shown."""
    from reslens.storage import writes  # a `Lens` needs no DuckDB
    from reslens.storage.database import Database, run_lock
    from reslens.workflows.reports import claim_report, store_aggregate
    from reslens.workflows.result import RunResult

    if not prompt.strip():
        raise InputError("the prompt is empty")
    files = locate_model(model, options.revision, options.trust_remote_code)
    detector, database = as_detector(given), Database(db)
    database.prepare()
    note(f"loading {model}")
    executor = InProcess.load(files, options)
    job = executor.job("generate", one_prompt(prompt), options)
    job = replace(job, detector_file=str(given) if given else None)
    check_detector(detector, info := job.info, _log.warning)
    page = claim_report(database, info.run_id)
    with run_lock(database, info.run_id):
        run = executor.generate(job, detector, watcher)
        paths = tuple(sorted(executor.replica.engine.paths))
        with database.writing() as connection:
            writes.forget_run(connection, info.run_id)
            writes.begin_run(connection, info)
            writes.append_shards(connection, info.run_id, [ShardRows(run.rows, paths)])
        summary = store_aggregate(database, info.run_id, aggregate(run, detector))
    return RunResult.of(info, "complete", database, summary=summary, report=page), run
