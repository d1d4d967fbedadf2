"""A stored example as a reader sees it: what was asked, and its tokens in whole characters."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from reslens.storage.records import RunInfo, StoredRun
from reslens.tasks.data.example import Example
from reslens.tasks.prompts.template import Template, UnfilledError
from reslens.tasks.prompts.turns import Turns, split_instructions, system_turn, turns_of, user_turn
from reslens.tasks.report.wording import token_text


def as_asked(info: RunInfo, row: Mapping[str, Any]) -> Turns:
    """The turns before a row of `predictions`, with template and system turn, but no shots.

    Format 1 did not record which column a placeholder names, and may get its bare prompt.
    """
    settings = info.settings
    example = Example(
        example_id=row["example_id"],
        prompt=row["prompt"],
        answers=row["answers"] or (),
        group_id=row["group_id"],
        extra=row["extra"],
        messages=row["messages"],
        response=row["emitted"],
        label=row["correct"],
        choices=row.get("choices") or (),
        context=row["context"],
    )
    is_bare = not example.messages and not example.context
    turns = [user_turn(example.prompt)] if is_bare else turns_of(example, None)
    if settings.template:
        extra_columns = list(json.loads(example.extra))
        template = Template.of(settings.template, settings.template_columns, extra_columns)
        if all(map(template.path, template.placeholders())):
            with suppress(UnfilledError):
                turns = turns_of(example, template, settings.verbatim)
    if system := settings.system:
        _, rest = split_instructions(turns)
        return [system_turn(system), *rest]
    return turns


class AlternativeToken(NamedTuple):
    """One of the final layer's likeliest tokens."""

    token: str
    probability: float


@dataclass(frozen=True)
class StoredToken:
    """One row of `tokens`, with its rows of `layers`."""

    text: str
    cross_entropy: float
    alternatives: list[AlternativeToken]
    layers: list[int]  # that were read, and that the next four are of
    by_layer: NDArray[np.float64]  # cross-entropy
    expected_by_layer: NDArray[np.float64]  # NaN where there is no expected token
    ranks: list[int]
    top_tokens: list[str]


@dataclass(frozen=True)
class Piece:
    """A token, with any before it that only began its character.

    Their probabilities multiply, so their cross-entropies add.
    """

    tokens: tuple[StoredToken, ...]

    @property
    def text(self) -> str:
        return token_text(self.tokens[-1].text)

    @property
    def cross_entropy(self) -> float:
        return sum(token.cross_entropy for token in self.tokens)

    @property
    def by_layer(self) -> NDArray[np.float64]:
        return np.asarray(sum(token.by_layer for token in self.tokens))


@dataclass(frozen=True)
class GeneratedText:
    example_id: int
    prompt: str
    pieces: list[Piece]
    n_tokens: int  # generated, which may be more than the pieces hold

    @property
    def n_shown(self) -> int:
        return sum(len(piece.tokens) for piece in self.pieces)


def join_pieces(tokens: Sequence[StoredToken]) -> list[Piece]:
    pieces = []
    unfinished: list[StoredToken] = []
    for token in tokens:
        unfinished.append(token)
        if token.text:
            pieces.append(Piece(tuple(unfinished)))
            unfinished = []
    if unfinished:
        pieces.append(Piece(tuple(unfinished)))
    return pieces


def of_examples(table: pa.Table, example_ids: Sequence[int]) -> pa.Table:
    return table.filter(pc.is_in(table["example_id"], pa.array(example_ids, pa.int64())))


def read_tokens(
    run: StoredRun, example_ids: Sequence[int], max_tokens: int
) -> defaultdict[int, list[StoredToken]]:
    """The first `max_tokens` of each example, in order. An example may have none."""

    def wanted_rows(table: pa.Table, *further_keys: str) -> pa.Table:
        table = of_examples(table, example_ids)
        table = table.filter(pc.less(table["position"], max_tokens))
        keys = ("example_id", "position", *further_keys)
        return table.sort_by([(key, "ascending") for key in keys])

    layers = wanted_rows(run.rows.layers, "layer")
    layers_read = layers["layer"].unique().to_pylist()
    depth = len(layers_read) or 1

    def by_token_and_layer(column: str) -> NDArray[np.float64]:
        return np.asarray(layers[column].to_numpy(), np.float64).reshape(-1, depth)

    emitted = by_token_and_layer("cross_entropy")
    expected = by_token_and_layer("expected_cross_entropy")
    ranks = layers["rank"].to_pylist()
    top_tokens = layers["top_token"].to_pylist()
    tokens = defaultdict(list)
    for index, row in enumerate(wanted_rows(run.rows.tokens).to_pylist()):
        layer_rows = slice(index * depth, (index + 1) * depth)
        token = StoredToken(
            text=row["token"],
            cross_entropy=row["cross_entropy"],
            alternatives=[AlternativeToken(**stored) for stored in row["alternatives"] or []],
            layers=layers_read,
            by_layer=emitted[index],
            expected_by_layer=expected[index],
            ranks=ranks[layer_rows],
            top_tokens=top_tokens[layer_rows],
        )
        tokens[row["example_id"]].append(token)
    return tokens


def count_tokens(run: StoredRun, example_ids: Sequence[int]) -> dict[int, int]:
    """By example, also for one that has none."""
    counts = dict.fromkeys(example_ids, 0)
    owners = of_examples(run.rows.tokens, example_ids)["example_id"]
    for entry in pc.value_counts(owners).to_pylist():
        counts[entry["values"]] = entry["counts"]
    return counts


def read_texts(run: StoredRun, example_ids: Sequence[int], max_tokens: int) -> list[GeneratedText]:
    """In the order of their ids."""
    tokens = read_tokens(run, example_ids, max_tokens)
    lengths = count_tokens(run, example_ids)
    texts = []
    for row in of_examples(run.rows.predictions, example_ids).sort_by("example_id").to_pylist():
        example_id = row["example_id"]
        prompt = as_asked(run.info, row)[-1]["content"]
        pieces = join_pieces(tokens[example_id])
        texts.append(GeneratedText(example_id, prompt, pieces, lengths[example_id]))
    return texts
