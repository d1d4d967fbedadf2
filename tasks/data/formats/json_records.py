"""Records from JSON, JSON Lines or Python. Numbers and dates keep their spelling."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from reslens.tasks.data.cell_paths import parse_path, template_paths
from reslens.tasks.data.columns import chosen_columns, roles_named
from reslens.tasks.data.logs.conversations import is_api_response, is_request
from reslens.tasks.data.logs.logged_turns import is_turn
from reslens.tasks.data.source import (
    MAX_COLUMNS,
    MAX_NESTING,
    DataSource,
    SourceRow,
    SourceTable,
    choose,
    phrase_table,
    refusal,
)
from reslens.tasks.data.values import TOO_DEEP, CellError, JsonNumber

Records = Iterable[tuple[int, Any]]

_OBJECT = 'an object such as {"prompt": "…", "answer": "…"}'
_SPACE = re.compile(r"[\s\ufeff]*")


def read_json(name: str, text: str, source: DataSource) -> SourceTable:
    """Records from an array, from one value after another, or from one object that wraps them."""
    first = [value for _, value in islice(json_values(name, text), 2)]
    is_array = text.startswith("[", _skip(text, 0))
    if len(first) == 1 and isinstance(first[0], dict) and not is_array:
        return read_records(name, first[0], source)
    return _table(name, lambda: json_values(name, text), "line", source)


def read_records(name: str, given: list[Any] | dict[str, Any], source: DataSource) -> SourceTable:
    """A list of records, or an object that holds them."""
    records = _unwrap(name, given, source) if isinstance(given, dict) else given
    return _table(name, lambda: enumerate(records, 1), "record", source)


def _table(name: str, outer: Callable[[], Records], unit: str, source: DataSource) -> SourceTable:
    """Reads twice, first for the keys, so that the records are never all in memory."""
    chosen = chosen_columns(source)
    chosen.pop("context", None)  # it may stand in the record around its examples
    in_template = {path.column for path in template_paths(source.template)}

    def read() -> Records:
        for place, record in outer():
            for row in _nested_examples(record, chosen, in_template) or [record]:
                yield place, row

    filled = ((place, record) for place, record in read() if _is_filled(record))
    keys: dict[str, Any] = {}
    are_phrases = None  # the first record decides
    for place, record in islice(filled, source.limit):
        if are_phrases is None:
            are_phrases = isinstance(record, str)
        if not isinstance(record, str if are_phrases else dict):
            wanted = "a text" if are_phrases else _OBJECT
            raise refusal(name, f"this record is not {wanted}", place, unit)
        if isinstance(record, dict):
            keys.update(record)
            if len(keys) > MAX_COLUMNS:
                raise refusal(name, f"more keys than the limit of {MAX_COLUMNS:,}", place, unit)
    if are_phrases is None:
        raise refusal(name, "holds no rows")
    if are_phrases:
        return phrase_table(name, read(), unit)

    def rows() -> Iterator[SourceRow]:
        for place, record in read():
            if isinstance(record, dict):
                yield place, [record.get(key) for key in keys]

    return SourceTable(name, [key.strip() for key in keys], rows(), unit)


def _nested_examples(
    record: Any, chosen: Mapping[str, str], in_template: Collection[str], depth: int = 0
) -> list[dict[str, Any]]:
    """The examples nested in a record that is none, each with the fields around it, as in SQuAD."""
    if not isinstance(record, dict) or depth > MAX_NESTING:
        return []
    list_keys = [key for key, value in record.items() if _holds_records(value)]
    if (depth or list_keys) and roles_named(list(record), chosen):
        return [record] if depth else []
    for list_key in list_keys:
        if list_key in in_template:
            continue
        around = {key: value for key, value in record.items() if key != list_key}
        examples = []
        for child in record[list_key]:
            for example in _nested_examples(child, chosen, in_template, depth + 1):
                examples.append(around | example)
        if examples:
            return examples
    return []


def _is_filled(record: Any) -> bool:
    values = record.values() if isinstance(record, dict) else [record]
    for value in values:
        if isinstance(value, str):
            value = value.strip()
        if value not in (None, "", [], {}):
            return True
    return False


def _unwrap(name: str, whole: dict[str, Any], source: DataSource) -> list[Any]:
    """The records of a file that is a single object."""
    if _is_one_example(whole, source):
        return [whole]
    chosen = chosen_columns(source)
    if roles_named(list(whole), chosen):
        records = _records_from_columns(name, whole)
        if records is not None:
            return records
    list_keys = [key for key, value in whole.items() if _holds_records(value)]
    if any(is_turn(whole[key][0]) and roles_named([key], chosen) for key in list_keys):
        return [whole]
    table_keys = [key for key in list_keys if _is_table(whole[key], chosen)]
    if roles_named([key for key in whole if key not in table_keys], chosen) >= 2:
        return [whole]
    if table_keys or len(list_keys) == 1:
        wanted = source.split if len(table_keys) > 1 else None
        return list(whole[choose(name, "split", table_keys or list_keys, wanted)])
    if not roles_named(list(whole), chosen):  # promptfoo's are under `results.results`
        wrappers = [value for value in whole.values() if _wraps_table(value, chosen)]
        if len(wrappers) == 1:
            return _unwrap(name, wrappers[0], source)
    if whole and all(isinstance(value, dict) for value in whole.values()):  # records by their id
        return [{"id": key, **record} for key, record in whole.items()]
    return [whole]


def _records_from_columns(name: str, whole: dict[str, Any]) -> list[dict[str, Any]] | None:
    """None unless each value is a whole column: a list, or an object by row as pandas writes."""
    columns = list(whole.values())
    if all(isinstance(column, list) for column in columns) and not _holds_records(columns[0]):
        if len({len(column) for column in columns}) > 1:
            raise refusal(name, "its columns are lists of different lengths")
        return [dict(zip(whole, row, strict=True)) for row in zip(*columns, strict=True)]
    if not all(isinstance(column, dict) for column in columns):
        return None
    records = []
    for row_label in dict.fromkeys(chain.from_iterable(columns)):
        records.append({key: column.get(row_label) for key, column in whole.items()})
    return records


def _is_one_example(whole: dict[str, Any], source: DataSource) -> bool:
    """Whether its values are an example's own objects, and not records or whole columns."""
    chosen = chosen_columns(source)
    messages = whole.get(chosen.get("messages", ""))
    response = whole.get(chosen.get("response", ""))
    if is_request(messages) or is_api_response(response):
        return True
    paths = [parse_path(name) for name in chosen.values() if name not in whole]
    for path in [*paths, *template_paths(source.template)]:
        if path and path.steps:
            cell = whole.get(path.column)
            if isinstance(cell, dict) and path.steps[0] in cell:
                return True
    return False


def _wraps_table(value: Any, chosen: Mapping[str, str]) -> bool:
    return isinstance(value, dict) and any(_is_table(inner, chosen) for inner in value.values())


def _is_table(value: Any, chosen: Mapping[str, str]) -> bool:
    """Whether these are records of examples. Any kind of record may have a `label`."""
    return _holds_records(value) and roles_named([*value[0].keys() - {"label"}], chosen) > 0


def _holds_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        twice = min(key for key, count in counts.items() if count > 1)
        raise CellError(f"an object has the key {twice[:40]!r} twice")
    return record


_DECODER = json.JSONDecoder(
    object_pairs_hook=_object,
    parse_int=JsonNumber,
    parse_float=JsonNumber,
    parse_constant=lambda word: None if word == "NaN" else word,
)


def _skip(text: str, position: int) -> int:
    space = _SPACE.match(text, position)
    return space.end() if space else position


def json_values(name: str, text: str) -> Iterator[tuple[int, Any]]:
    """The items of a top-level array, or else each top-level value, with the line it starts on."""
    position = _skip(text, 0)
    in_array = text.startswith("[", position)
    if in_array:
        position = _skip(text, position + 1)
    line = 1
    counted_to = 0
    while position < len(text):
        line += text.count("\n", counted_to, position)
        counted_to = position
        if in_array and text[position] == "]":
            if _skip(text, position + 1) < len(text):
                raise refusal(name, "more follows the array; give each record as an object", line)
            return
        try:
            value, end = _DECODER.raw_decode(text, position)
        except json.JSONDecodeError as error:
            cause = f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
            if error.lineno != line:
                cause += f", in the record that starts on line {line}"
            raise refusal(name, cause, error.lineno) from error
        except CellError as error:
            raise refusal(name, str(error), line) from error
        except RecursionError as error:
            raise refusal(name, TOO_DEEP, line) from error
        yield line, value
        position = _skip(text, end)
        if text.startswith(",", position):
            position = _skip(text, position + 1)
        elif in_array and text[position : position + 1] not in ("]", ""):
            raise refusal(name, "not valid JSON: no comma follows this record", line)
    if in_array:
        raise refusal(name, "not valid JSON: the file ends before the array's closing ]", line)
