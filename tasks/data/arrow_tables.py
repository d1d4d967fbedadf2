"""Sources that are typed already: Parquet files and `datasets.Dataset`."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from reslens.core.errors import first_line
from reslens.tasks.data.table import SourceTable, refusal

_BATCH_ROWS = 2048


def read_parquet(name: str, file: Any) -> SourceTable:
    """`file` is a path or a buffer."""
    try:
        parquet = pq.ParquetFile(file)
        features = datasets.Features.from_arrow_schema(_readable(parquet.schema_arrow))
    except (pa.ArrowException, OSError, ValueError) as error:
        raise refusal(name, f"not a readable Parquet file ({first_line(error)})") from error
    columns = list(features)
    batches = parquet.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
    return _table(name, columns, features, batches)


def read_dataset(name: str, dataset: datasets.Dataset) -> SourceTable:
    columns = _readable(dataset.data.schema).names
    batches = dataset.with_format("arrow").iter(_BATCH_ROWS)
    return _table(name, columns, dataset.features, batches)


def _readable(schema: pa.Schema) -> pa.Schema:
    """Without images, audio and other bytes, and without the index that pandas saves."""
    kept = [
        field
        for field in schema
        if "binary" not in str(field.type) and not field.name.startswith("__index_level_")
    ]
    return pa.schema(kept, schema.metadata)


def _table(name: str, columns: list[str], features: Any, batches: Iterable[Any]) -> SourceTable:
    def rows() -> Iterator[tuple[Any, ...]]:
        try:
            for batch in batches:
                yield from zip(*(_values(batch[c], features[c]) for c in columns), strict=True)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise refusal(name, f"its rows cannot be read ({first_line(error)})") from error

    return SourceTable(name, [column.strip() for column in columns], enumerate(rows(), 1), "row")


def _values(column: Any, feature: Any) -> list[Any]:
    if pa.types.is_float32(column.type):  # through text, so that 0.1 is not 0.10000000149
        return [text and float(text) for text in column.cast(pa.string()).to_pylist()]
    values: list[Any] = column.to_pylist()
    if isinstance(feature, datasets.ClassLabel):
        names = dict(enumerate(feature.names))
        return [names.get(value) for value in values]  # -1 marks a hidden label
    if isinstance(column.type, pa.JsonType):
        return [text and json.loads(text) for text in values]
    return values
