"""`reslens diff`: what changed from one stored run to another. The database is only read."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from reslens.core.errors import InputError, ReslensError
from reslens.core.files import PAGE, refuse_link, write_files
from reslens.storage.database import Connection, Database
from reslens.storage.reads import info_of, read_columns
from reslens.storage.records import RunInfo
from reslens.storage.run_pairs import OTHER_DATA, SIDES, RunPair
from reslens.storage.runs import distinctions, find_runs, list_runs
from reslens.tasks.analysis.run_diff import Diff, DiffedRun, diff_of
from reslens.tasks.methods.all_methods import method_of
from reslens.tasks.report.diff_wording import finding
from reslens.tasks.report.pages.diff_page import diff_page, examples_to_show
from reslens.tasks.report.wording import layer_ranges, shareable

_MATCHABLE = (
    *("example_id", "extra", "group_id", "prompt"),
    *("expected", "emitted", "n_tokens", "finish_reason"),
)
_log = logging.getLogger(__name__)


def diff_runs(database: Database, first: str, second: str, on: str | None = None) -> Diff:
    """Examples are matched by their data, or by their values in the column `on`."""
    with database.reading() as connection:
        by_id = {entry["run_id"]: entry for entry in list_runs(connection)}
        entries = [by_id[find_runs(connection, [given])[0]] for given in (first, second)]
        infos = a, b = [info_of(entry) for entry in entries]
        pair = RunPair(connection, a.run_id, b.run_id)
        matched_by = _match(connection, pair, a, b, on)
        same_tokens = a.model_revision == b.model_revision or pair.share_a_vocabulary()
        same_layers = same_tokens and a.n_layers == b.n_layers
        answers = pair.answers(same_tokens, same_layers)
        runs = _diffed_runs(pair, entries)
        if not len(answers):
            raise InputError(_nothing_matches(runs, on))

        detectors = [_detector_of(entry) for entry in entries]
        layers = pair.layer_agreement() if same_layers else []
        notes = [
            *_notes_on_matching(infos, runs, on),
            *_notes_on_answers(a, b, answers, *detectors),
            *_notes_on_layers(a, b, same_tokens, [one.layer for one in layers]),
        ]
        diff = diff_of(answers, runs, matched_by, layers, notes, same_tokens)
        diff = replace(diff, finding=finding(diff, same_detector=detectors[0] == detectors[1]))
        shown = examples_to_show(diff, answers, max(a.n_layers, b.n_layers))
        shown_ids = [example.first_id for example in shown]
        shown_layers = [pair.layers_of(side, shown_ids) for side in SIDES]
    folder = f"diff-{database.checked_id(a.run_id)}-{database.checked_id(b.run_id)}"
    page = diff_page(diff, shown, *shown_layers)
    return replace(diff, report=_written(database.path.parent / folder, page))


def _match(connection: Connection, pair: RunPair, a: RunInfo, b: RunInfo, on: str | None) -> str:
    """Returns what the examples were matched by."""
    if on == "example_id" or (on is None and a.data_hash == b.data_hash):
        pair.match_by_id()
        return on or "their data"
    if on is None:
        pair.match_by_data()
        return "their data"
    from reslens.tasks.analysis.slices import EMPTY, column_values  # it imports scikit-learn

    keyed = []
    for info in (a, b):
        predictions = read_columns(connection, info.run_id, "predictions", *_MATCHABLE)
        column, texts = column_values(info, predictions, [on], "--on")
        values = pa.array([None if text == EMPTY else text for text in texts], pa.string())
        keyed.append(pa.table({"example_id": predictions["example_id"], "value": values}))
    pair.match_by_values(*keyed)
    return f"the column {column}"


def _diffed_runs(pair: RunPair, entries: list[dict[str, Any]]) -> list[DiffedRun]:
    """Without this machine's paths, since a diff is passed on."""
    runs = []
    for side, entry, settings in zip(SIDES, entries, distinctions(entries), strict=True):
        unmatched = defaultdict(list)
        for example_id, reason in pair.unmatched(side):
            unmatched[reason].append(example_id)
        names = entry["name"], shareable(entry["model"]), shareable(entry["dataset"])
        runs.append(DiffedRun(entry["run_id"], *names, settings, dict(unmatched)))
    return runs


def _nothing_matches(runs: list[DiffedRun], on: str | None) -> str:
    first, second = runs
    for run in runs:
        if not run.unmatched:
            return f"run {run.run_id} has no scored example to compare"
    if on is not None:
        return (
            f"no value of --on {on} occurs once in run {first.run_id} and once in {second.run_id}; "
            "give a column that tells the examples apart, or several as A,B"
        )
    column = "prompt" if OTHER_DATA in first.unmatched else "COLUMN"
    return (
        f"runs {first.run_id} and {second.run_id} share no example, by prompt, context, "
        f"conversation and expected answers; --on {column} matches by that column alone"
    )


def _detector_of(entry: dict[str, Any]) -> tuple[Any, Any] | None:
    source = (entry["summary"] or {}).get("detector_source")
    return (source["run_id"], source["threshold"]) if source else None


def _notes_on_matching(
    infos: list[RunInfo], runs: list[DiffedRun], on: str | None
) -> Iterator[str]:
    for info in infos:
        if info.status != "complete":
            yield f"Run {info.run_id} is {info.status}: its examples so far may not be typical."
    if on is None and OTHER_DATA in runs[0].unmatched:
        yield "--on prompt also matches examples whose context, conversation or answers differ."


def _notes_on_answers(
    a: RunInfo, b: RunInfo, answers: pa.Table, first_detector: object, second_detector: object
) -> Iterator[str]:
    def runs_with(column: str) -> int:
        sides = (answers[f"{side}_{column}"] for side in SIDES)
        return sum(values.null_count < len(values) for values in sides)

    if runs_with("correct") == 1:
        yield "Only one run has labels, so accuracy and AUC cannot be compared."
    elif runs_with("correct") == 2 and a.grading != b.grading:
        yield f"The first run is graded by {a.grading}, and the second by {b.grading}."
    if runs_with("flagged") == 1:
        yield "Only one run has a detector's flags, so flags cannot be compared."
    elif runs_with("flagged") == 2 and first_detector != second_detector:
        yield "The runs have different detectors, so a flag can change where the answer does not."
    if method_of(a).whole_answers != method_of(b).whole_answers:
        yield "One run holds answers only up to their first wrong token, so more count as changed."


def _notes_on_layers(
    a: RunInfo, b: RunInfo, same_tokens: bool, shared_layers: list[int]
) -> Iterator[str]:
    if not same_tokens:
        yield (
            "The models have different tokenizers, so their top tokens and cross-entropies cannot "
            "be compared. Answers are compared as texts."
        )
    if a.n_layers != b.n_layers:
        yield (
            f"The models have different depths, {a.n_layers} and {b.n_layers} layers, so they "
            "cannot be compared layer by layer."
        )
    elif same_tokens and not shared_layers:
        yield "One run holds no layers to compare."
    if 1 < len(shared_layers) <= a.n_layers:
        yield (
            f"Both runs hold only {layer_ranges(shared_layers)}, so answers may part earlier "
            "than is shown."
        )
    if len(shared_layers) > 1 and a.settings.lens != b.settings.lens:
        yield "The runs have different lenses, so inner layers differ even where the models do not."


def _written(folder: Path, page: bytes) -> Path | None:
    """A diff is worth having even beside a database whose folder cannot be written."""
    try:
        refuse_link(folder)
        write_files(folder, {PAGE: page})
    except ReslensError as error:
        _log.warning("the page is not written: %s", error)
        return None
    return folder / PAGE
