"""Data sets that the `datasets` library opens: on the hub, or in a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import datasets

from reslens.core.errors import ReslensError, first_line
from reslens.core.escaping import visible
from reslens.tasks.data.source import DataSource
from reslens.tasks.data.table import choose, refusal


def open_folder(name: str, folder: Path, source: DataSource) -> datasets.Dataset:
    """A folder from `save_to_disk`, or one laid out like a hub repository."""
    try:
        with _quiet():
            if not any((folder / mark).exists() for mark in ("state.json", "dataset_dict.json")):
                return _load(name, str(folder.resolve()), source)
            saved = datasets.load_from_disk(str(folder.resolve()))
    except ReslensError:
        raise
    except Exception as error:  # the library has no common class for unreadable data
        raise refusal(name, f"this folder is no readable data set ({_cause(error)})") from error
    if isinstance(saved, datasets.DatasetDict):
        return saved[choose(name, "split", [str(split) for split in saved], source.split)]
    return saved


def open_hub(name: str, source: DataSource) -> datasets.Dataset:
    try:
        with _quiet():
            return _load(name, name, source)
    except ReslensError:
        raise
    except datasets.exceptions.DatasetNotFoundError as error:
        cause = "no such file, nor a hub data set open to you; a gated one needs `hf auth login`"
        raise refusal(name, cause) from error
    except (
        ValueError,
        RuntimeError,
        FileNotFoundError,
        datasets.exceptions.DatasetsError,
    ) as error:
        raise refusal(name, f"this hub data set cannot be read ({_cause(error)})") from error
    except Exception as error:  # HTTP errors come from three libraries
        message = f"{name}: no such file, and the download from the hub failed ({_cause(error)})"
        raise ReslensError(visible(message)) from error


def _load(name: str, path: str, source: DataSource) -> datasets.Dataset:
    try:
        builder = datasets.load_dataset_builder(path, source.dataset_config)
    except ValueError as error:
        if "Config name is missing" not in str(error) and "BuilderConfig" not in str(error):
            raise
        found = str(error).partition("[")[2].partition("]")[0][:600]
        raise refusal(name, f"--dataset-config must be one of {found}") from error
    splits = [str(split) for split in builder.config.data_files or builder.info.splits or ()]
    split = choose(name, "split", splits, source.split)
    dataset = datasets.load_dataset(path, source.dataset_config, split=split)
    offline = builder.name == "cache"
    if dataset.info.builder_name != "csv" or (builder.info.features and not offline):
        return dataset
    # Where the card declares no types, the CSV loader reads 007 as 7 and NA as missing.
    as_text = {"converters": dict.fromkeys(dataset.column_names, str), "na_filter": False}
    try:
        return datasets.load_dataset(path, source.dataset_config, split=split, **as_text)
    except ValueError:
        if offline:  # its card declared types, so no second reading was cached
            return dataset
        raise


def _cause(error: BaseException) -> str:
    wrapped = isinstance(error, datasets.exceptions.DatasetGenerationError) and error.__cause__
    return first_line(wrapped or error)


@contextmanager
def _quiet() -> Iterator[None]:
    """No progress bars, and no call to the download counter or the data set viewer's host."""
    config = datasets.config
    before = config.HF_UPDATE_DOWNLOAD_COUNTS, config.USE_PARQUET_EXPORT
    had_bars = datasets.is_progress_bar_enabled()
    config.HF_UPDATE_DOWNLOAD_COUNTS = config.USE_PARQUET_EXPORT = False
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        config.HF_UPDATE_DOWNLOAD_COUNTS, config.USE_PARQUET_EXPORT = before
        if had_bars:
            datasets.enable_progress_bars()
