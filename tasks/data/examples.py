"""Turning a source's rows into the table that every run starts from."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa

from reslens.storage.records import EXAMPLES
from reslens.tasks.data.cells import CellError, accepted_answers, single_text, split_last_word, tidy
from reslens.tasks.data.columns import fold
from reslens.tasks.data.table import MAX_COLUMNS, SourceTable, listing, refusal

_BATCH_ROWS = 8192
_GROUP_CHARACTERS = 60
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def check_columns(table: SourceTable) -> None:
    if len(table.columns) > MAX_COLUMNS:
        raise refusal(table.name, f"has more columns than the limit of {MAX_COLUMNS:,}")
    if repeated := [name for name, count in Counter(table.columns).items() if count > 1]:
        raise refusal(table.name, f"more than one column is named {listing(repeated)}; rename one")


def other_columns(table: SourceTable, roles: dict[str, str]) -> tuple[str, ...]:
    """The columns without a role, in an order that does not depend on the source's."""
    others = (column for column in table.columns if column not in roles.values())
    return tuple(sorted(others, key=lambda column: (fold(column), column)))


def build_examples(
    table: SourceTable, roles: dict[str, str], limit: int | None, keep_answers: bool
) -> tuple[pa.Table, str]:
    """The first `limit` non-empty rows as EXAMPLES, and the SHA-256 of their content."""
    others = other_columns(table, roles)
    digest = hashlib.sha256(json.dumps([fold(column) for column in others]).encode())
    # The encoder is far quicker on single texts than on objects, so rows are put together here.
    keys = [f"{_to_json(column)}:" for column in others]

    def examples() -> Iterator[tuple[Any, ...]]:
        index = {column: position for position, column in enumerate(table.columns)}
        example_id = 0
        for place, row in table.rows:
            try:
                cells = [tidy(value) for value in row]
                if not any(cells):
                    continue
                by_role = {role: cells[index[column]] for role, column in roles.items()}
                prompt, answers, group = _example(by_role, roles, table.has_lists)
                answers = answers if keep_answers else []
                values = [_to_json(cells[index[column]]) for column in others]
                extra = "{" + ",".join(map(str.__add__, keys, values)) + "}"
                content = [*map(_to_json, (prompt, group, *answers)), *values]
                digest.update(f"{','.join(content)}\n".encode())
            except CellError as error:
                raise refusal(table.name, str(error), place, table.unit) from error
            except UnicodeEncodeError as error:
                cause = "a text holds half of a Unicode surrogate pair, as from a cut emoji"
                raise refusal(table.name, cause, place, table.unit) from error
            yield example_id, prompt, answers, group, extra, None, None, None, [], None
            example_id += 1

    rows = islice(examples(), limit)
    batches = []
    while batch := list(islice(rows, _BATCH_ROWS)):
        batches.append(_arrow(batch))
    if not batches:
        raise refusal(table.name, "holds no rows")
    return pa.concat_tables(batches), digest.hexdigest()


def _example(
    cells: dict[str, Any], roles: dict[str, str], has_lists: bool
) -> tuple[str, list[str], str]:
    if "text" in roles:
        prompt, answers = split_last_word(single_text(cells["text"], roles["text"]))
    else:
        prompt, answers = single_text(cells["prompt"], roles["prompt"]), []
        if "answer" in roles:
            answers = accepted_answers(cells["answer"], roles["answer"], has_lists)
    group = single_text(cells["group"], roles["group"]) if "group" in roles else ""
    return prompt, answers, group or _group_of(prompt)


def _group_of(prompt: str) -> str:
    if len(prompt) <= _GROUP_CHARACTERS:
        return prompt
    return f"{prompt[:40]}… {hashlib.sha256(prompt.encode()).hexdigest()[:16]}"


def _arrow(rows: Sequence[tuple[Any, ...]]) -> pa.Table:
    columns = zip(EXAMPLES, zip(*rows, strict=True), strict=True)
    return pa.table([pa.array(values, field.type) for field, values in columns], schema=EXAMPLES)
