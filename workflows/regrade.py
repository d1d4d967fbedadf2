"""A new run from a stored one, graded by other rules or by labels. No model is needed."""

import hashlib
import json
import logging
import os
import shlex
from dataclasses import replace
from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from reslens.core.errors import InputError
from reslens.core.options import Options
from reslens.storage import writes
from reslens.storage.database import Database, run_lock
from reslens.storage.reads import read_entry
from reslens.storage.records import SAMPLES, Rows, RunInfo, ShardRows, StoredRun, table_of
from reslens.tasks.data.keyed import read_labels
from reslens.tasks.grading.graders import LABELS, Rules
from reslens.tasks.methods.meaning import by_rules, clusters
from reslens.tasks.methods.registry import method_of
from reslens.tasks.report.aggregation import aggregate
from reslens.workflows.job import run_identity
from reslens.workflows.reports import claim_report, load_run, store_aggregate
from reslens.workflows.result import RunResult

_log = logging.getLogger(__name__)


def regrade(database: Database, given: str, options: Options, labels: Any = None) -> RunResult:
    """By `options.match` and `options.extract`, or by `labels`: a file or a table."""
    if (labels is None) == (options.match is None and options.extract is None):
        raise InputError("give either rules, with --match or --extract, or a file with --labels")
    if labels is None and options.label_means != "correct":
        raise InputError("--label-means says what the labels mean; give them with --labels")
    old = load_run(database, given)
    if method_of(old.info).free_text:
        raise InputError(
            f"run {old.info.run_id} is a generation, which has no answers to grade; "
            "`reslens run --unlabelled --match text` makes replies that can be labelled"
        )
    if old.info.status != "complete":
        raise InputError(f"run {old.info.run_id} is {old.info.status}; run its command again first")
    new = _by_rules(old, options) if labels is None else _by_labels(old, labels, options)
    return _stored(database, new, old.info.run_id)


def _by_rules(old: StoredRun, options: Options) -> StoredRun:
    match = options.match or old.info.settings.get("match") or "text"
    rules, predictions = Rules.of(match, options.extract), old.rows.predictions
    accepted = predictions["answers"].to_pylist()
    if len(old.rows.choices) or not any(accepted):
        has = "picks among choices" if len(old.rows.choices) else "has no expected answers"
        raise InputError(f"run {old.info.run_id} {has}, so only --labels can grade it")
    _warn_of_cut_replies(old, rules, match)
    places = map(rules.match, predictions["emitted"].to_pylist(), accepted)
    graded = [
        (answers[at or 0], at is not None) if answers else (None, None)
        for answers, at in zip(accepted, places, strict=True)
    ]
    expected, correct = zip(*graded, strict=True)
    rows = _with_expected(old.rows, pa.array(expected, pa.string()))
    rows = replace(rows, predictions=_with(rows.predictions, correct=pa.array(correct, pa.bool_())))
    # One-token samples were compared with the first token, and not with `emitted`.
    judged = old.info.settings.get("entailment_model") or not method_of(old.info).whole_answers
    if len(rows.samples) and not judged:
        rows = replace(rows, samples=_reclustered(rows, rules))
    flags = ["--match", match, *(["--extract", options.extract] if options.extract else [])]
    info = _derived(old.info, rules.name, flags, match=match, extract=options.extract)
    return replace(_kept(old), info=info, rows=rows)


def _warn_of_cut_replies(old: StoredRun, rules: Rules, match: str) -> None:
    again = f"run the model again with --match {match}{' and --extract' * bool(rules.extract)}"
    ends = old.rows.predictions["finish_reason"].to_pylist()
    method = method_of(old.info)
    if not method.whole_answers and (match != "exact" or rules.extract):
        _log.warning(
            "run %s holds each answer only up to its first wrong token, so these rules miss "
            "what the model would have said next; %s", old.info.run_id, again,
        )  # fmt: skip
    elif method.writes and rules.multiline and {"newline", None} & set(ends):
        _log.warning(
            "run %s ended replies at their first newline, so these rules see one line alone; %s",
            old.info.run_id, again,
        )  # fmt: skip


def _with_expected(rows: Rows, expected: pa.Array) -> Rows:
    """Only the model could tell the cross-entropy of another expected answer, so it goes."""
    predictions, layers = rows.predictions, rows.layers
    changed = predictions["example_id"].filter(pc.not_equal(predictions["expected"], expected))
    stale = pc.is_in(layers["example_id"], changed)
    layers = _with(
        layers, expected_cross_entropy=pc.if_else(stale, None, layers["expected_cross_entropy"])
    )
    return replace(rows, predictions=_with(predictions, expected=expected), layers=layers)


def _reclustered(rows: Rows, rules: Rules) -> pa.Table:
    """The rules also decide which samples mean the same."""
    said = dict(
        zip(*rows.predictions.select(["example_id", "emitted"]).to_pydict().values(), strict=True)
    )
    samples = []
    for example_id, drawn in groupby(rows.samples.to_pylist(), lambda row: row["example_id"]):
        own = list(drawn)
        found = clusters("", said[example_id], [row["text"] for row in own], by_rules(rules))
        samples += [row | meaning._asdict() for row, meaning in zip(own, found, strict=True)]
    return table_of(SAMPLES, samples)


def _by_labels(old: StoredRun, given: Any, options: Options) -> StoredRun:
    labels = read_labels(given, options.label_means, old.info.run_id, set(old.rows.example_ids))
    correct = [labels.get(at) for at in old.rows.predictions["example_id"].to_pylist()]
    if (missing := correct.count(None)) == len(correct):
        raise InputError(f"--labels holds no label for any answer of run {old.info.run_id}")
    if missing:
        _log.warning("%s of %s answers have no label, and are unlabelled", missing, len(correct))
    flags = ["--labels", os.fspath(given) if isinstance(given, str | os.PathLike) else "FILE"]
    flags += ["--label-means", "wrong"] * (options.label_means == "wrong")
    digest = hashlib.sha256(json.dumps(correct).encode()).hexdigest()
    predictions = _with(old.rows.predictions, correct=pa.array(correct, pa.bool_()))
    info = _derived(old.info, LABELS, flags, labels=digest)
    return replace(_kept(old), info=info, rows=replace(old.rows, predictions=predictions))


def _with(table: pa.Table, **columns: Any) -> pa.Table:
    return pa.table([columns.get(n, table[n]) for n in table.column_names], schema=table.schema)


def _derived(old: RunInfo, grading: str, flags: list[str], **decisive: str | None) -> RunInfo:
    """The method is named, since `match` no longer tells how the answers were read."""
    changes = {"unlabelled": None, "labels": None, **decisive}
    settings = {name: value for name, value in old.settings.items() if name not in changes}
    settings |= {name: value for name, value in changes.items() if value}
    return replace(
        old,
        run_id=run_identity(old.run_id, grading, decisive),
        settings=settings | {"method": method_of(old).name, "graded_from": old.run_id},
        command=shlex.join(["reslens", "grade", old.run_id, *flags]),
        grading=grading,
    )


def _stored(database: Database, run: StoredRun, old_id: str) -> RunResult:
    run_id = run.info.run_id
    database.prepare()
    page = claim_report(database, run_id)
    with run_lock(database, run_id):
        with database.reading(patience=None) as connection:
            old, entry = read_entry(connection, old_id) or {}, read_entry(connection, run_id) or {}
        reused = entry.get("status") == "complete"
        if reused and page.exists():
            summary = entry["summary"]
        else:
            aggregated = aggregate(load_run(database, run_id) if reused else run)
            paths = tuple(filter(None, (old.get("forward_path") or "").split("+")))
            with database.writing() as connection:
                writes.begin_run(connection, run.info)
                writes.append_shards(connection, run_id, [ShardRows(run.rows, paths)])
            summary = store_aggregate(database, run_id, aggregated)
    return RunResult.of(run.info, "complete", database, summary=summary, report=page, reused=reused)


def _kept(old: StoredRun) -> StoredRun:
    """What does not depend on the grades: all that its detector said."""
    summary = {"detector_source": old.summary.get("detector_source")}
    return StoredRun(old.info, old.rows, old.detections, summary=summary)
