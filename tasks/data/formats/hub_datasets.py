"""Data sets that the `datasets` library opens: on the hub, or in a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import datasets
import pyarrow as pa

from reslens.core.errors import ReslensError, first_line, rate_limit
from reslens.core.escaping import visible
from reslens.tasks.data.formats.arrow_tables import BATCH_ROWS, read_batches, read_object
from reslens.tasks.data.source import DataSource, SourceTable, choose, refusal

# No call to the download counter or the data set viewer's host, and no torch for a stream.
_SWITCHED_OFF = ("HF_UPDATE_DOWNLOAD_COUNTS", "USE_PARQUET_EXPORT", "TORCH_AVAILABLE")


def open_folder(name: str, folder: Path, source: DataSource) -> SourceTable:
    """A folder from `save_to_disk`, or one laid out like a hub repository."""
    try:
        with _quiet():
            if any((folder / mark).exists() for mark in ("state.json", "dataset_dict.json")):
                dataset, has_lists = datasets.load_from_disk(str(folder.resolve())), True
            else:
                dataset = _load(name, str(folder.resolve()), source, streams=False)
                has_lists = not _is_csv(dataset)
    except ReslensError:
        raise
    except Exception as error:  # the library has no common class for unreadable data
        raise refusal(name, f"this folder is no readable data set ({_cause(error)})") from error
    return replace(read_object(name, dataset, source), has_lists=has_lists)


def open_hub(name: str, source: DataSource) -> SourceTable:
    """Under `--limit` it streams, since a download prepares every split in full."""
    with _on_the_hub(name):
        dataset = _load(name, name, source, streams=source.limit is not None)
        batches = dataset.with_format("arrow").iter(min(source.limit or BATCH_ROWS, BATCH_ROWS))

    def fetch() -> pa.Table | None:
        with _on_the_hub(name):
            return next(batches, None)

    table = read_batches(name, dataset.features, iter(fetch, None))
    return replace(table, has_lists=not _is_csv(dataset))


def _is_csv(dataset: Any) -> bool:
    return bool(dataset.info.builder_name == "csv")


def _load(name: str, path: str, source: DataSource, streams: bool) -> Any:
    try:
        builder = datasets.load_dataset_builder(path, source.dataset_config)
    except ValueError as error:
        if "Config name is missing" not in str(error) and "BuilderConfig" not in str(error):
            raise
        configs = str(error).partition("[")[2].partition("]")[0][:600]
        raise refusal(name, f"--dataset-config must be one of {configs}") from error
    splits = [str(split) for split in builder.config.data_files or builder.info.splits or ()]
    offline = builder.name == "cache"
    options = {
        "split": choose(name, "split", splits, source.split),
        "streaming": streams and not offline,
    }
    dataset = datasets.load_dataset(path, source.dataset_config, **options)
    if not _is_csv(dataset) or (builder.info.features and not offline):
        return dataset
    # Where the card declares no types, the CSV loader reads 007 as 7 and NA as missing.
    columns = dataset.column_names or next(iter(dataset), ())
    as_text = {"converters": dict.fromkeys(columns, str), "na_filter": False}
    try:
        return datasets.load_dataset(path, source.dataset_config, **options, **as_text)
    except ValueError:
        if offline:  # its card declared types, so no second reading was cached
            return dataset
        raise


@contextmanager
def _on_the_hub(name: str) -> Iterator[None]:
    try:
        with _quiet():
            yield
    except ReslensError:
        raise
    except datasets.exceptions.DatasetNotFoundError as error:
        cause = "no such file, nor a hub data set open to you; a gated one needs `hf auth login`"
        raise refusal(name, cause) from error
    except Exception as error:  # HTTP errors come from three libraries
        unreadable = (
            ValueError | RuntimeError | FileNotFoundError | datasets.exceptions.DatasetsError
        )
        if limited := rate_limit(visible(name), error):
            raise limited from error
        if isinstance(error, unreadable):
            raise refusal(name, f"this hub data set cannot be read ({_cause(error)})") from error
        message = f"{name}: no such file, and the download from the hub failed ({_cause(error)})"
        raise ReslensError(visible(message)) from error


def _cause(error: BaseException) -> str:
    if isinstance(error, datasets.exceptions.DatasetGenerationError) and error.__cause__:
        return first_line(error.__cause__)
    return first_line(error)


@contextmanager
def _quiet() -> Iterator[None]:
    before = {setting: getattr(datasets.config, setting) for setting in _SWITCHED_OFF}
    had_bars = datasets.is_progress_bar_enabled()
    for setting in _SWITCHED_OFF:
        setattr(datasets.config, setting, False)
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        for setting, value in before.items():
            setattr(datasets.config, setting, value)
        if had_bars:
            datasets.enable_progress_bars()
