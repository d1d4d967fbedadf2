"""Sources that are typed already: Parquet files, and the tables of Python's libraries."""

import json
import sys
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from reslens.core.errors import InputError, first_line
from reslens.tasks.data.formats.json_records import read_records
from reslens.tasks.data.source import MAX_NESTING, DataSource, SourceTable, choose, refusal
from reslens.tasks.data.values import JsonText

BATCH_ROWS = 2048


def read_parquet(name: str, file: Any) -> SourceTable:
    """`file` is a path or a buffer."""
    try:
        parquet = pq.ParquetFile(file)
        schema = parquet.schema_arrow
    except (pa.ArrowException, OSError, ValueError) as error:
        raise refusal(name, f"not a readable Parquet file ({first_line(error)})") from error
    batches = parquet.iter_batches(BATCH_ROWS, columns=_readable(schema), use_threads=False)
    return _table(name, schema, batches)


def read_object(name: str, given: Any, source: DataSource) -> SourceTable:
    """A data set of `datasets`, a data frame, an Arrow table, or lists and dictionaries."""
    datasets = sys.modules.get("datasets")  # unless it is imported, `given` is none of its kinds
    if datasets:
        if isinstance(given, datasets.DatasetDict | datasets.IterableDatasetDict):
            given = given[choose(name, "split", [str(split) for split in given], source.split)]
        if isinstance(given, datasets.Dataset | datasets.IterableDataset):
            return read_batches(name, given.features, given.with_format("arrow").iter(BATCH_ROWS))
    if isinstance(given, list | tuple | dict):
        return read_records(name, _native(given), source)
    if hasattr(given, "itertuples"):  # pandas, whose columns may mix types, unlike Arrow's
        frame = given.reset_index(allow_duplicates=True) if all(given.index.names) else given
        rows = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
        columns = [str(column).strip() for column in frame.columns]
        return SourceTable(name, columns, enumerate(map(_native, rows), 1), "row")
    if hasattr(given, "__arrow_c_stream__") and hasattr(given, "columns"):
        table = pa.table(given)
        return _table(name, table.schema, table.to_batches(BATCH_ROWS))
    raise InputError(
        "dataset must be a name, a path, a list of dicts, a data frame, an Arrow table or a "
        f"datasets.Dataset, not {type(given).__name__}"
    )


def read_batches(name: str, features: Any, batches: Iterator[pa.Table]) -> SourceTable:
    """The batches of a data set of `datasets`. A streamed one may not know its `features`."""
    if features:
        return _table(name, features.arrow_schema, batches)
    first = next(batches, None)
    if first is None:
        raise refusal(name, "holds no rows")
    return _table(name, first.schema, chain([first], batches))


def _native(value: Any, depth: int = 0) -> Any:
    """With Python's own lists and numbers in place of numpy's, and every key a text."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if depth > MAX_NESTING + 2:  # it will be refused
        return value
    if isinstance(value, Mapping):
        return {str(key): _native(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_native(item, depth + 1) for item in value]
    return value


def _readable(schema: pa.Schema) -> list[str]:
    """Without images, audio and other bytes, and without the index that pandas saves."""
    return [
        field.name
        for field in schema
        if "binary" not in str(field.type) and not field.name.startswith("__index_level_")
    ]


def _table(name: str, schema: pa.Schema, batches: Iterable[Any]) -> SourceTable:
    columns = _readable(schema)

    def rows() -> Iterator[tuple[Any, ...]]:
        try:
            described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
            features = described.get("info", {}).get("features") or {}
            for batch in batches:
                by_column = [_values(batch[column], features.get(column)) for column in columns]
                yield from zip(*by_column, strict=True)
        except (pa.ArrowException, OSError, ValueError, KeyError) as error:
            raise refusal(name, f"its rows cannot be read ({first_line(error)})") from error

    headings = [column.strip() for column in columns]
    return SourceTable(name, headings, enumerate(rows(), 1), "row", pads_objects=True)


def _values(column: Any, feature: Any) -> list[Any]:
    if pa.types.is_float32(column.type):  # through text, so that 0.1 is not 0.10000000149
        return [float(text) if text else None for text in column.cast(pa.string()).to_pylist()]
    values: list[Any] = column.to_pylist()
    if pa.types.is_integer(column.type) and isinstance(feature, dict) and "names" in feature:
        names = dict(enumerate(feature["names"]))  # of a ClassLabel
        return [names.get(value) for value in values]  # -1 marks a hidden label
    if isinstance(column.type, pa.JsonType):
        return [json.loads(text) if text else None for text in values]
    if "arrow.json" in str(column.type):
        return [_with_json_text(value, column.type) for value in values]
    return values


def _with_json_text(value: Any, kind: pa.DataType) -> Any:
    """`datasets` keeps a nested value of mixed types as JSON. Its reader is told so."""
    if isinstance(kind, pa.JsonType):
        return JsonText(value) if value else value
    if isinstance(value, dict):
        return {key: _with_json_text(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_json_text(item, kind.value_type) for item in value]
    return value
