"""A diff in sentences and tables, which the terminal, Markdown and the page all show."""

import os
from typing import NamedTuple

from reslens.core.escaping import markdown_table, markdown_text
from reslens.storage.runs import settings_in_words
from reslens.tasks.analysis.run_diff import Diff, DiffedExample, DiffedRun, count_partings
from reslens.tasks.report.wording import (
    MISSING,
    counted,
    interval,
    number,
    percent,
)

_VERDICTS = {1: "better", 0: "not clearly better or worse", -1: "worse"}
_LISTED = 20  # examples, outside the page
_CELL_CHARACTERS = 40
_SHARED_CHARACTERS = 20  # that are kept before the place where two long answers fork


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def finding(diff: Diff, same_detector: bool) -> str:
    """Whether the second run is better, and then all else that clearly changed."""
    sentences = [_verdict(diff, same_detector)]
    n_regraded = (diff.fixed or 0) + (diff.broken or 0)
    if diff.accuracy and n_regraded and diff.changed > n_regraded:
        sentences.append("The others kept their grade.")
    if (accuracy := diff.accuracy) and accuracy.direction:
        sentences.append(
            f"Accuracy goes from {percent(accuracy.first)} to {percent(accuracy.second)}."
        )
    if diff.newly_flagged or diff.no_longer_flagged:
        newly = counted(diff.newly_flagged or 0, "answer")
        sentences.append(
            f"The detector newly flags {newly}, and clears {diff.no_longer_flagged:,}."
        )
    for whose, auc in (("final layer's", diff.auc), ("detector's", diff.detector_auc)):
        if auc and auc.direction:
            sentences.append(
                f"The {whose} AUC goes from {number(auc.first)} to {number(auc.second)}."
            )
    if n_alone := sum(
        len(ids) for run in (diff.first, diff.second) for ids in run.unmatched.values()
    ):
        sentences.append(f"{counted(n_alone, 'example')} could not be matched.")
    return " ".join(sentences)


def _verdict(diff: Diff, same_detector: bool) -> str:
    """By the labels, or without them by the flags."""
    changes = f"{diff.changed:,} of {counted(diff.matched, 'answer')} changed"
    grades = f"{diff.fixed or 0:,} fixed and {diff.broken or 0:,} broken"
    if not diff.changed and (diff.fixed or diff.broken):
        return f"No answer changed, but their grades did: {grades}."
    if not diff.changed:
        return f"No answer changed, of the {diff.matched:,} that both runs have."
    if diff.accuracy:
        return f"The second run is {_VERDICTS[diff.accuracy.direction]}: {changes}, with {grades}."
    if diff.flagged_share and same_detector:
        verdict = _VERDICTS[-diff.flagged_share.direction]
        return f"By the detector, the second run is {verdict}: {changes}."
    return f"{changes}. To tell which run is better, both need labels or the same detector."


def facts(diff: Diff) -> dict[str, str]:
    """The two runs, and how their examples were matched."""
    matched = f"{counted(diff.matched, 'example')}, by {diff.matched_by}"
    lines = {"first": _described(diff.first), "second": _described(diff.second), "matched": matched}
    unmatched = [
        f"{len(ids):,} of the {side} run, {reason} ({_some(ids)})"
        for side, run in (("first", diff.first), ("second", diff.second))
        for reason, ids in run.unmatched.items()
    ]
    return lines | ({"unmatched": "; ".join(unmatched)} if unmatched else {})


def _described(run: DiffedRun) -> str:
    text = f"{run.model} on {run.dataset}"
    if run.settings:
        text += f", {settings_in_words(run.settings)}"
    return f"{run.name}: {text} (run {run.run_id})" if run.name else f"{text} (run {run.run_id})"


def _some(example_ids: list[int]) -> str:
    listed = ", ".join(map(str, example_ids[:3]))
    return f"example{'s' * (len(example_ids) > 1)} {listed}{', …' * (len(example_ids) > 3)}"


def measures_table(diff: Diff) -> Table:
    measures = {
        "accuracy": diff.accuracy,
        "AUC of the final layer": diff.auc,
        "share flagged": diff.flagged_share,
        "AUC of the detector": diff.detector_auc,
        "cross-entropy, unchanged answers": diff.cross_entropy,
        "cross-entropy, expected token": diff.expected_cross_entropy,
    }
    rows = []
    for name, change in measures.items():
        if change:
            values = [number(change.first), number(change.second), number(change.difference, "+")]
            ends = interval(change.low, change.high, "+")
            rows.append([name, *values, ends, f"{change.examples:,}"])
    return Table(["measure", "first", "second", "change", "95% interval", "examples"], rows)


def compares_layers(diff: Diff) -> bool:
    """The final layer alone, as `verify` reads it, tells no more than the answers do."""
    return len(diff.layers) > 1


def layers_table(diff: Diff) -> Table:
    first_parts, stays_apart = count_partings(diff.examples)
    rows = [
        [str(layer), _share(same), f"{first_parts[layer]:,}", f"{stays_apart[layer]:,}"]
        for layer, same in ((one.layer, one.same_top_token) for one in diff.layers)
        if compares_layers(diff)
    ]
    return Table(["layer", "same top token", "first differ here", "differ from here on"], rows)


def _share(share: float) -> str:
    """100% means all."""
    return ">99.9%" if 0.9995 <= share < 1 else percent(share)


def examples_table(diff: Diff) -> Table:
    header = ["example", "change", "prompt", "first", "second"]
    rows = []
    for example in diff.examples[:_LISTED]:
        row = [str(example.first_id), example.kind.replace("_", " "), _end_of(example.prompt)]
        row += forked_answers(example)
        if compares_layers(diff):
            row.append(MISSING if example.first_layer is None else str(example.first_layer))
        rows.append(row)
    return Table([*header, "parts at layer"] if compares_layers(diff) else header, rows)


def _end_of(prompt: str) -> str:
    return prompt if len(prompt) <= _CELL_CHARACTERS else f"…{prompt[1 - _CELL_CHARACTERS :]}"


def forked_answers(example: DiffedExample) -> list[str]:
    """Both answers in quotes, cut to the place where they first differ."""
    answers = [example.first_emitted, example.second_emitted]
    start = 0
    if answers[0] != answers[1] and max(map(len, answers)) > _CELL_CHARACTERS:
        shared = os.path.commonprefix(answers)  # noqa: RUF071, as these are no paths
        start = max(len(shared) - _SHARED_CHARACTERS, 0)
        if start and " " in shared[start:]:
            start = shared.index(" ", start) + 1  # at a word's beginning
    end = start + _CELL_CHARACTERS
    return [f"“{'…' * (start > 0)}{text[start:end]}{'…' * (len(text) > end)}”" for text in answers]


def tables(diff: Diff) -> list[Table]:
    every = (measures_table(diff), layers_table(diff), examples_table(diff))
    return [table for table in every if table.rows]


def closing_notes(diff: Diff) -> list[str]:
    """For under the `tables`."""
    if len(diff.examples) <= _LISTED:
        return diff.notes
    listed = f"{_LISTED} of the {len(diff.examples):,} examples that differ are listed."
    return [f"{listed} The page has more, and --json all.", *diff.notes]


def diff_markdown(diff: Diff) -> str:
    """For a pull request."""
    parts = [f"**{markdown_text(diff.finding)}**"]
    parts.append(
        "\n".join(f"- {name}: {markdown_text(text)}" for name, text in facts(diff).items())
    )
    for header, rows in tables(diff):
        parts.append(markdown_table(header, [list(map(markdown_text, row)) for row in rows]))
    return "\n\n".join([*parts, *map(markdown_text, closing_notes(diff))])
