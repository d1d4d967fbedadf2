"""The parts of a tracked word's logit, as the rows that the terminal and the page show."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from reslens.core.escaping import visible
from reslens.tasks.lens.parts import Attribution, LogitParts
from reslens.tasks.lens.positions import Grid
from reslens.tasks.report.grid_cells import label_of, tracked_labels

CENTRED_MEANING = (
    "A centred logit is less the mean of all tokens' logits, "
    "since a shift of them all changes no probability."
)
_COLUMN = 11  # characters
_CLEAR_LEAD = 1.25  # how many times the runner-up a part must add to be named alone


@dataclass(frozen=True)
class PartsRow:
    label: str
    cells: list[str]  # attention, MLP and the sum so far: centred, and then of the raw logit


@dataclass(frozen=True)
class WordParts:
    title: str
    finding: str
    rows: list[PartsRow]


class Part(NamedTuple):
    name: str
    added: float  # to a centred logit


class Writers(NamedTuple):
    """What makes a word's centred logit: its parts, from the highest to the lowest."""

    total: float
    parts: list[Part]


def writers_of(attribution: Attribution, position: int, word: int) -> Writers:
    added = _in_order(attribution.centred)[position, word].tolist()
    names = ["the embedding"]
    for layer in range(1, len(added) // 2):
        names += [f"the attention of layer {layer}", f"the MLP of layer {layer}"]
    names.append("the bias, which is the same for every text,")
    parts = [Part(*part) for part in zip(names, added, strict=True)]
    return Writers(sum(added), sorted(parts, key=lambda part: -part.added))


def describe_writers(word: str, writers: Writers) -> str:
    total, (first, second, *_, last) = writers
    if round(total, 2) <= 0:
        lowering = f", and {last.name} lowers it most ({last.added:+.2f})" if last.added < 0 else ""
        return f"The model does not favour “{word}”: its centred logit is {total:z.2f}{lowering}."
    if first.added < _CLEAR_LEAD * second.added:
        return (
            f"No single part writes “{word}”: of its centred logit of {total:.2f}, {first.name} "
            f"adds {first.added:+.2f} and {second.name} {second.added:+.2f}."
        )
    return (
        f"{first.name[0].upper()}{first.name[1:]} does most to write “{word}”: it adds "
        f"{first.added:+.2f} to a centred logit of {total:.2f}, and no other part more than "
        f"{second.added:+z.2f}."
    )


def word_tables(grid: Grid, attribution: Attribution, position: int) -> list[WordParts]:
    after = label_of(grid, grid.token_ids[position]).strip()
    labels = ["embedding", *(str(layer) for layer in range(1, grid.n_layers + 1)), "plus bias"]
    tables = []
    for word, name in enumerate(tracked_labels(grid)):
        logit = _cells(attribution.logit, position, word)
        centred = _cells(attribution.centred, position, word)
        rows = [PartsRow(label, centred[row] + logit[row]) for row, label in enumerate(labels)]
        title = (
            f"What each layer adds to the logit of {name}, after “{after}” at position {position}"
        )
        finding = describe_writers(name, writers_of(attribution, position, word))
        tables.append(WordParts(title, finding, rows))
    return tables


def terminal_parts(grid: Grid, attribution: Attribution, position: int) -> str:
    lines = []
    for table in word_tables(grid, attribution, position):
        lines += [table.finding, f"{table.title}:", ""]
        lines.append(_line("", ["centred", "", "", "logit"]))
        lines.append(_line("layer", ["attention", "MLP", "sum so far"] * 2))
        lines += [_line(row.label, row.cells) for row in table.rows]
        lines.append("")
    lines.append(CENTRED_MEANING)
    return "\n".join(visible(line) for line in lines)


def arrow_parts(grid: Grid, attribution: Attribution) -> pa.Table:
    """A row for each position, word and part."""
    blocks = range(1, grid.n_layers + 1)
    layers = np.array([0, *np.repeat(blocks, 2), grid.n_layers])
    names = pa.array(["embedding", *["attention", "mlp"] * grid.n_layers, "bias"])
    logit = _in_order(attribution.logit)
    position, word, part = np.indices(logit.shape).reshape(3, -1)
    first_tokens = [grid.texts[token] for token in grid.tracked.values()]
    return pa.table(
        {
            "position": position,
            "layer": layers[part],
            "word": pa.array(grid.tracked, pa.string()).take(word),
            "token": pa.array(first_tokens, pa.string()).take(word),
            "part": names.take(part),
            "contribution": logit.ravel(),
            "centred_contribution": _in_order(attribution.centred).ravel(),
        }
    )


def _in_order(parts: LogitParts) -> NDArray[np.float32]:
    """(position, word, part): the embedding, each block's attention and MLP, and the bias."""
    columns = [parts.embedding]
    for block in range(parts.attention.shape[1]):
        columns += [parts.attention[:, block], parts.mlp[:, block]]
    columns.append(np.broadcast_to(parts.bias, parts.embedding.shape))
    return np.stack(columns, axis=2)


def _cells(parts: LogitParts, position: int, word: int) -> list[list[str]]:
    so_far = parts.embedding[position, word]
    rows = [["", "", f"{so_far:z.2f}"]]
    for block in range(parts.attention.shape[1]):
        attention, mlp = parts.attention[position, block, word], parts.mlp[position, block, word]
        so_far = so_far + attention + mlp
        rows.append([f"{attention:+z.2f}", f"{mlp:+z.2f}", f"{so_far:z.2f}"])
    rows.append(["", "", f"{so_far + parts.bias[word]:z.2f}"])
    return rows


def _line(label: str, cells: list[str]) -> str:
    return "".join(cell.rjust(_COLUMN) for cell in (label, *cells)).rstrip()
