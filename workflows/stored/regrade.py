"""A new run from a stored one, graded by other rules or by labels. No model is needed."""

import hashlib
import json
import logging
import os
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from reslens.core.errors import InputError
from reslens.core.options import Options, flag
from reslens.core.progress import Progress
from reslens.storage import writes
from reslens.storage.database import Database, run_lock
from reslens.storage.reads import read_entry
from reslens.storage.records import SAMPLES, Rows, ShardRows, StoredRun, table_of
from reslens.storage.run_settings import RunSettings
from reslens.storage.run_summary import Evaluation, RunSummary
from reslens.tasks.analysis.results import MEANINGS
from reslens.tasks.data.keyed_tables import read_labels
from reslens.tasks.detector.applying import detectors_by_sentence
from reslens.tasks.grading.graders import LABELS, grader_for, keeping_verdicts
from reslens.tasks.grading.rules import RuleGrader
from reslens.tasks.grading.stage import with_columns
from reslens.tasks.grading.submission import Submission
from reslens.tasks.methods.all_methods import method_of
from reslens.tasks.passes.samples import CLUSTERING_VERSION
from reslens.tasks.report.aggregation import aggregate
from reslens.workflows.job.run_id import rule_settings, run_identity
from reslens.workflows.job.run_result import RunResult
from reslens.workflows.stored.reports import claim_report, load_run, store_aggregate

_JUDGE_SETTINGS = ("judge_model", "judge_server", "judge_prompt")
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Agreement:
    compared: int  # answers that both graded
    agreed: int
    share: float
    kappa: float | None  # Cohen's. None where both give one and the same grade throughout
    newly_correct: int
    newly_wrong: int


def agreement_between(old: Sequence[bool | None], new: Sequence[bool | None]) -> Agreement | None:
    """None if no answer has both grades."""
    from sklearn.metrics import cohen_kappa_score

    pairs = [pair for pair in zip(old, new, strict=True) if None not in pair]
    if not pairs:
        return None
    old_grades, new_grades = zip(*pairs, strict=True)
    newly_correct, newly_wrong = pairs.count((False, True)), pairs.count((True, False))
    agreed = len(pairs) - newly_correct - newly_wrong
    kappa = None
    if len({*old_grades, *new_grades}) == 2:
        kappa = float(cohen_kappa_score(old_grades, new_grades))
    return Agreement(len(pairs), agreed, agreed / len(pairs), kappa, newly_correct, newly_wrong)


def regrade(
    database: Database,
    given: str,
    options: Options,
    labels: Any = None,
    progress: Progress | None = None,
) -> RunResult:
    """By the grader that `options` name, or by `labels`: a file or a table."""
    has_grader = bool(options.changed("match", "extract", "grader"))
    if has_grader == (labels is not None):
        raise InputError(
            "give either rules, with --match, --extract or --grader, or a file with --labels"
        )
    if labels is None and options.label_means == "wrong":
        raise InputError("--label-means says what the labels mean; give them with --labels")
    old = load_run(database, given)
    if method_of(old.info).free_text:
        raise InputError(
            f"run {old.info.run_id} is a generation, which has no answers to grade; "
            "`reslens run --unlabelled --match text` makes replies that can be labelled"
        )
    if old.info.status != "complete":
        raise InputError(f"run {old.info.run_id} is {old.info.status}; run its command again first")
    database.prepare()
    if labels is None:
        new = _by_grader(old, options, database, progress or Progress())
    else:
        new = _by_labels(old, labels, options)
    return _stored_with_agreement(database, old, new)


def regrade_if_outdated(database: Database, run_id: str, options: Options) -> RunResult | None:
    """A run with the grades that `--grader` gives now, if the stored run has others.

    The run's id covers the grader's file, but cannot cover all that it imports or reads.
    """
    old = load_run(database, run_id)
    new = _by_grader(old, options, database, Progress())
    if new.rows.predictions["correct"].equals(old.rows.predictions["correct"]):
        return None
    result = _stored_with_agreement(database, old, new)
    _log.warning(
        "--grader %s grades otherwise than it did for run %s; its grades as it stands are run %s",
        options.grader,
        run_id,
        result.run_id,
    )
    return result


def _stored_with_agreement(database: Database, old: StoredRun, new: StoredRun) -> RunResult:
    result = _stored(database, _with_free_id(database, new), old.info.run_id)
    return replace(result, summary=result.summary | {"agreement": _agreement(old, new, result)})


def _by_grader(
    old: StoredRun, options: Options, database: Database, progress: Progress
) -> StoredRun:
    plugin, predictions = options.grader, old.rows.predictions
    match = "text" if plugin else options.match or old.info.settings.match or "text"
    rules = RuleGrader.of(match, options.extract)
    # The stored run may be somebody else's, so its server is never asked. It only tells a judge
    # elsewhere that the usual key is not for it.
    writer = old.info.settings.server if options.judge_server else None
    grader = grader_for(rules, replace(options, match=match, server=options.server or writer))
    columns = ("example_id", "prompt", "emitted", "answers", "finish_reason")
    submissions = [Submission(*row.values()) for row in predictions.select(columns).to_pylist()]
    if len(old.rows.choices):
        raise InputError(
            f"run {old.info.run_id} picks among choices, so only --labels can grade it"
        )
    if not plugin and not any(submission.answers for submission in submissions):
        raise InputError(
            f"run {old.info.run_id} has no expected answers, so only --labels or --grader can "
            "grade it"
        )
    flags = ["--grader", str(plugin)] if plugin else ["--match", match]
    _warn_of_cut_replies(old, rules, flags)

    decisive: dict[str, Any] = {"match": match, "extract": options.extract, **grader.identities}
    # One-token samples were compared with the first token, and not with `emitted`.
    keeps_clusters = old.info.settings.entailment_model or not method_of(old.info).whole_answers
    clusters_again = len(old.rows.samples) and not keeps_clusters and not plugin
    if clusters_again:
        decisive |= rule_settings(CLUSTERING_VERSION)

    new_id = run_identity(old.info.run_id, grader.name, decisive)
    grades = keeping_verdicts(grader, database, progress, new_id).grade(submissions)
    expected = [
        submission.answers[grade.answer_index] if submission.answers else None
        for submission, grade in zip(submissions, grades, strict=True)
    ]
    rows = _with_expected(old.rows, pa.array(expected, pa.string()))
    rows = _with_grades(rows, [grade.correct for grade in grades])
    if clusters_again:
        rows = replace(rows, samples=_clustered_again(rows, rules))

    for name in ("extract", "judge_model", "judge_server"):
        if decisive.get(name):
            flags += [flag(name), str(decisive[name])]
    return _derived(old, rows, grader.name, flags, decisive)


def _warn_of_cut_replies(old: StoredRun, rules: RuleGrader, flags: list[str]) -> None:
    remedy = f"run the model again with {shlex.join(flags)}"
    if rules.extract:
        remedy += " and --extract"
    method, run_id = method_of(old.info), old.info.run_id
    finish_reasons = set(old.rows.predictions["finish_reason"].to_pylist())
    if not method.whole_answers and (flags != ["--match", "exact"] or rules.extract):
        _log.warning(
            "run %s holds each answer only up to its first wrong token, so these rules miss "
            "what the model would have said next; %s",
            run_id,
            remedy,
        )
    elif method.writes and rules.multiline and finish_reasons & {"newline", None}:
        _log.warning(
            "run %s ended replies at their first newline, so these rules see one line alone; %s",
            run_id,
            remedy,
        )


def _with_expected(rows: Rows, expected: pa.Array) -> Rows:
    """Only the model could measure another expected answer, so those measures go."""
    predictions, layers = rows.predictions, rows.layers
    changed = predictions["example_id"].filter(pc.not_equal(predictions["expected"], expected))
    is_stale = pc.is_in(layers["example_id"], changed)
    names = ("expected_cross_entropy", "expected_rank")
    measures = {name: pc.if_else(is_stale, None, layers[name]) for name in names}
    return replace(
        rows,
        predictions=with_columns(predictions, expected=expected),
        layers=with_columns(layers, **measures),
    )


def _with_grades(rows: Rows, correct: list[bool | None]) -> Rows:
    """An answer whose grade changes loses its spans and sentence labels, which would belie it."""
    predictions, sentences = rows.predictions, rows.sentences
    grades = pa.array(correct, pa.bool_())
    is_kept = pc.equal(predictions["correct"], grades).fill_null(False)
    spans = pc.if_else(is_kept, predictions["spans"], None)
    in_kept_answer = pc.is_in(sentences["example_id"], predictions["example_id"].filter(is_kept))
    labels = pc.if_else(in_kept_answer, sentences["correct"], None)
    return replace(
        rows,
        predictions=with_columns(predictions, correct=grades, spans=spans),
        sentences=with_columns(sentences, correct=labels),
    )


def _clustered_again(rows: Rows, rules: RuleGrader) -> pa.Table:
    """The rules also decide which samples mean the same."""
    predictions = rows.predictions.select(["example_id", "emitted"]).to_pylist()
    emitted = {row["example_id"]: row["emitted"] for row in predictions}
    samples = []
    for example_id, group in groupby(rows.samples.to_pylist(), lambda row: row["example_id"]):
        drawn = list(group)
        meanings = rules.meanings(emitted[example_id], [row["text"] for row in drawn])
        samples += [row | meaning._asdict() for row, meaning in zip(drawn, meanings, strict=True)]
    return table_of(SAMPLES, samples)


def _by_labels(old: StoredRun, given: Any, options: Options) -> StoredRun:
    labels = read_labels(given, options.label_means, old.info.run_id, set(old.rows.example_ids))
    correct = [labels.get(id_) for id_ in old.rows.predictions["example_id"].to_pylist()]
    n_missing = correct.count(None)
    if n_missing == len(correct):
        raise InputError(f"--labels holds no label for any answer of run {old.info.run_id}")
    if n_missing:
        _log.warning("%s of %s answers have no label, and are unlabelled", n_missing, len(correct))
    flags = ["--labels", os.fspath(given) if isinstance(given, str | os.PathLike) else "FILE"]
    if options.label_means == "wrong":
        flags += ["--label-means", "wrong"]
    digest = hashlib.sha256(json.dumps(correct).encode()).hexdigest()
    return _derived(old, _with_grades(old.rows, correct), LABELS, flags, {"labels": digest})


def _derived(
    old: StoredRun, rows: Rows, grading: str, flags: list[str], decisive: dict[str, Any]
) -> StoredRun:
    """It keeps what does not depend on the grades: the user's scores, and its detector's."""
    superseded = {
        "unlabelled",
        "labels",
        "grader",
        "grader_name",
        *_JUDGE_SETTINGS,
        *decisive,
    }
    settings = {name: value for name, value in old.info.settings.items() if name not in superseded}
    settings |= {name: value for name, value in decisive.items() if value}
    # The rules that made its rows still hold for them.
    kept = [rule for rule in old.info.settings.get("rules") or () if rule != old.info.grading]
    if rules := sorted({*kept, *decisive.get("rules", ())}):
        settings["rules"] = rules
    # The method is named, since `match` no longer tells how the answers were read.
    settings |= {"method": method_of(old.info).name, "graded_from": old.info.run_id}
    info = replace(
        old.info,
        run_id=run_identity(old.info.run_id, grading, decisive),
        settings=RunSettings.of(settings),
        command=shlex.join(["reslens", "grade", old.info.run_id, *flags]),
        grading=grading,
    )
    user_scores = old.scores.filter(~pc.field("signal").isin(list(MEANINGS)))
    summary = RunSummary(
        detector_source=old.summary.detector_source,
        detectors=old.summary.detectors,
        evaluated=dict.fromkeys(old.summary.one_pass_scores, Evaluation(one_pass=True)),
    )
    return StoredRun(info, rows, old.detections, user_scores, summary, detectors_by_sentence(old))


def _with_free_id(database: Database, run: StoredRun) -> StoredRun:
    """A user's grader may grade otherwise under the same id, and a stored run keeps its rows."""
    run_id = run.info.run_id
    with database.reading(patience=None) as connection:
        entry = read_entry(connection, run_id) or {}
    if entry.get("status") != "complete":
        return run
    digest = _digest_of_grades(run.rows)
    if _digest_of_grades(load_run(database, run_id).rows) == digest:
        return run
    new_id = run_identity(run_id, digest, {})
    _log.warning(
        "run %s keeps the grades or clusters that this command gave earlier; today's differ, and "
        "are run %s",
        run_id,
        new_id,
    )
    return replace(run, info=replace(run.info, run_id=new_id))


def _digest_of_grades(rows: Rows) -> str:
    grades = rows.predictions.select(["correct", "expected"]).to_pydict()
    clusters = rows.samples.select(["cluster", "agrees"]).to_pydict()
    return hashlib.sha256(json.dumps([grades, clusters]).encode()).hexdigest()


def _agreement(old: StoredRun, new: StoredRun, result: RunResult) -> dict[str, Any] | None:
    """With the SQL that lists the answers whose grade has changed."""
    agreement = agreement_between(
        old.rows.predictions["correct"].to_pylist(), new.rows.predictions["correct"].to_pylist()
    )
    if agreement is None:
        return None
    query = (
        "SELECT example_id, a.prompt, a.emitted, a.answers, a.correct AS was_correct, b.correct "
        "FROM predictions a JOIN predictions b USING (example_id) "
        f"WHERE a.run_id = '{old.info.run_id}' AND b.run_id = '{result.run_id}' "
        "AND a.correct <> b.correct ORDER BY example_id"
    )
    return {"with_run": old.info.run_id, **asdict(agreement), "disagreements_sql": query}


def _stored(database: Database, run: StoredRun, old_id: str) -> RunResult:
    run_id = run.info.run_id
    page = claim_report(database, run_id)
    with run_lock(database, run_id):
        with database.reading(patience=None) as connection:
            old_entry = read_entry(connection, old_id) or {}
            entry = read_entry(connection, run_id) or {}
        reused = entry.get("status") == "complete"
        if reused and page.exists() and RunSummary.from_json(entry["summary"]).is_current:
            summary = entry["summary"]
        else:
            aggregated = aggregate(load_run(database, run_id) if reused else run)
            forward_path = old_entry.get("forward_path")
            paths = tuple(forward_path.split("+")) if forward_path else ()
            with database.writing() as connection:
                writes.begin_run(connection, run.info)
                writes.append_shards(connection, run_id, [ShardRows(run.rows, paths)])
            summary = store_aggregate(database, run_id, aggregated)
    return RunResult.of(run.info, "complete", database, summary=summary, report=page, reused=reused)
