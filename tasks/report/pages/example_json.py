"""A run's examples as the JSON that listing.js and example.js read."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NotRequired, TypedDict

import pyarrow as pa

from reslens.storage.records import StoredRun
from reslens.tasks.analysis.audit import wrong_by_a_space
from reslens.tasks.analysis.last_analysis import answer_detections
from reslens.tasks.chat_api.server import REFUSED
from reslens.tasks.grading.submission import CUT_OFF
from reslens.tasks.methods.all_methods import method_of
from reslens.tasks.report.pages.token_json import MAX_CHARACTERS, PieceJson, TokenPacker
from reslens.tasks.report.shown_examples import (
    as_asked,
    count_tokens,
    join_pieces,
    of_examples,
    read_tokens,
)
from reslens.tasks.report.wording import excerpt

StoredRow = dict[str, Any]  # with the columns of its table in `storage.tables`
_MAX_NAME = 60  # characters of a group or a role


@dataclass(frozen=True)
class TextLimits:
    """How much of one example a page holds."""

    characters: int = MAX_CHARACTERS  # of each text
    tokens: int = 4000  # of the answer
    turns: int = 200

    def halved(self) -> "TextLimits":
        return TextLimits(self.characters // 2, max(self.tokens // 2, 1), max(self.turns // 2, 2))


class ChoiceJson(TypedDict):
    text: str
    nats: float | None  # summed; None is infinite
    tokens: int
    chosen: bool
    expected: bool | None
    layers: list[float] | None  # its probability at each, if every choice is one token


class SampleJson(TypedDict):
    text: str
    nats: float | None
    cluster: int
    agrees: bool


class ExampleJson(TypedDict):
    id: int
    prompt: str
    expected: str
    emitted: str
    group: str
    correct: bool | None
    scores: list[float]  # for each slider; unrounded, so that the filters agree with its counts
    pieces: list[PieceJson]
    settles: NotRequired[float]  # the mean settling depth of its tokens
    turns: NotRequired[list[tuple[str, str]]]  # role and content
    inTemplate: NotRequired[str]  # the prompt
    thinking: NotRequired[str]
    unread: NotRequired[str]  # what follows the first token, where only that is read
    wrongBySpace: NotRequired[bool]
    cutOff: NotRequired[bool]  # at its limit, or in a loop
    refused: NotRequired[bool]  # by the server
    tokensLeftOut: NotRequired[int]  # by the page
    detector: NotRequired[tuple[float, bool | None]]  # the probability of error, and the flag
    choices: NotRequired[list[ChoiceJson]]
    samples: NotRequired[list[SampleJson]]


def pack_examples(
    run: StoredRun, scores: Mapping[int, list[float]], limits: TextLimits, packer: TokenPacker
) -> list[ExampleJson]:
    """Of the examples whose ids `scores` has, in the order of those."""
    example_ids = list(scores)
    tokens = read_tokens(run, example_ids, limits.tokens)
    token_counts = count_tokens(run, example_ids)
    detections = rows_by_example(answer_detections(run), example_ids)
    choices = rows_by_example(run.rows.choices, example_ids)
    samples = rows_by_example(run.rows.samples, example_ids)

    by_a_space = set(wrong_by_a_space(run)["example_id"].to_pylist())

    examples = []
    for row in of_examples(run.rows.predictions, example_ids).sort_by("example_id").to_pylist():
        example_id = row["example_id"]
        example = ExampleJson(
            id=example_id,
            prompt=excerpt(row["prompt"], limits.characters),
            expected=excerpt(row["expected"], limits.characters),
            emitted=excerpt(row["emitted"], limits.characters),
            group=excerpt(row["group_id"], _MAX_NAME),
            correct=row["correct"],
            scores=scores[example_id],
            pieces=packer.pack(join_pieces(tokens[example_id])),
        )
        choice_texts = [choice["text"] for choice in choices[example_id]]
        turns = as_asked(run.info, row | {"choices": choice_texts})
        if run.info.settings.chat or row["messages"]:
            example["turns"] = _turns([(turn["role"], turn["content"]) for turn in turns], limits)
        elif turns[-1]["content"] != row["prompt"]:
            example["inTemplate"] = excerpt(turns[-1]["content"], limits.characters)
        if not method_of(run.info).whole_answers and example["pieces"]:
            first_token = join_pieces(tokens[example_id])[0].text
            if row["emitted"] != first_token and row["emitted"].startswith(first_token):
                example["unread"] = excerpt(row["emitted"][len(first_token) :], limits.characters)
        if row["thinking"]:
            example["thinking"] = excerpt(row["thinking"], limits.characters)
        if example_id in by_a_space:
            example["wrongBySpace"] = True
        if row["finish_reason"] in CUT_OFF:
            example["cutOff"] = True
        if row["finish_reason"] == REFUSED:
            example["refused"] = True
        if token_counts[example_id] > limits.tokens:
            example["tokensLeftOut"] = token_counts[example_id] - limits.tokens
        for detection in detections[example_id]:
            example["detector"] = (detection["error_probability"], detection["flagged"])
        if choices[example_id]:
            example["choices"] = [_choice(choice, limits) for choice in choices[example_id]]
        if samples[example_id]:
            example["samples"] = [_sample(sample, limits) for sample in samples[example_id]]
        examples.append(example)
    return examples


def rows_by_example(table: pa.Table, ids: Sequence[int]) -> defaultdict[int, list[StoredRow]]:
    rows = defaultdict(list)
    for row in of_examples(table, ids).to_pylist():
        rows[row["example_id"]].append(row)
    return rows


def _turns(turns: list[tuple[str, str]], limits: TextLimits) -> list[tuple[str, str]]:
    """Of too many, the first and the latest."""
    left_out = len(turns) - limits.turns
    if left_out > 1:
        turns = [turns[0], (f"⟨{left_out:,} turns left out⟩", ""), *turns[1 + left_out :]]
    return [(excerpt(role, _MAX_NAME), excerpt(text, limits.characters)) for role, text in turns]


def _choice(row: StoredRow, limits: TextLimits) -> ChoiceJson:
    by_layer = row["layer_probabilities"] or []
    # Significant digits, since early layers give every choice next to nothing, and one leads.
    rounded = [float(f"{probability:.4g}") for probability in by_layer]
    return ChoiceJson(
        text=excerpt(row["text"], limits.characters),
        nats=_rounded_nats(-row["log_probability"]),
        tokens=row["n_tokens"],
        chosen=row["chosen"],
        expected=row["expected"],
        layers=rounded if len(rounded) > 1 else None,  # the final layer alone makes no curve
    )


def _sample(row: StoredRow, limits: TextLimits) -> SampleJson:
    return SampleJson(
        text=excerpt(row["text"], limits.characters),
        nats=_rounded_nats(row["sequence_cross_entropy"]),
        cluster=row["cluster"],
        agrees=row["agrees"],
    )


def _rounded_nats(nats: float) -> float | None:
    return round(nats, 2) if math.isfinite(nats) else None
