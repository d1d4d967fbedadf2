"""An experiment as a TOML file: the options of `reslens run`, with paths relative to the file.

The file may be somebody else's, so nothing in it can run code or name a host by itself.
"""

import difflib
import logging
import os
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import tomli_w

from reslens.core.errors import InputError, ReslensError
from reslens.core.files import EXPERIMENT, signed, write_files
from reslens.core.option_parsing import checked_option
from reslens.core.options import RUN_OPTIONS, flag
from reslens.core.terminal import short_path
from reslens.tasks.data.source import BUILT_IN
from reslens.tasks.detector.requirements import options_of
from reslens.workflows.job.job import Job

_SWEPT = ("model", "dataset")
_PLACES = (*_SWEPT, "db", "detector", "lens", "shots_from", "entailment_model")
_KEYS = list(dict.fromkeys([*_PLACES, *RUN_OPTIONS]))
_NO_PATHS = {"dataset": BUILT_IN, "shots_from": BUILT_IN, "detector": ("ready",)}
# With what each would let a file do. A Ray cluster's driver unpickles what the cluster sends.
_COMMAND_LINE_ONLY = {
    **dict.fromkeys(("signal", "grader", "trust_remote_code"), "run code"),
    **dict.fromkeys(("server", "judge_server"), "send your key and data to a server"),
    "address": "join a cluster",
}
_log = logging.getLogger(__name__)


def read_experiment(file: str | os.PathLike[str], given: Collection[str]) -> dict[str, Any]:
    """Its checked values, but for the options that are `given` otherwise, which win.

    `model` and `dataset` are always lists.
    """
    path = Path(file).expanduser()
    try:
        written = tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{file} is not TOML in UTF-8: {error}") from None
    if "model" in given:
        written.pop("revision", None)  # it pins the file's own model
    values = {}
    for key, value in written.items():
        if key not in _KEYS:
            (nearest,) = difflib.get_close_matches(key.lower(), _KEYS, n=1, cutoff=0)
            raise InputError(f"{file}: there is no key {key!r:.60}; the nearest is {nearest!r}")
        if key in given:
            continue
        try:
            values[key] = _checked(key, value, path.resolve().parent)
        except InputError as error:
            raise InputError(f"{file}, key {key!r}: {error}") from None
    return values


def _checked(key: str, value: Any, folder: Path) -> Any:
    if key in _COMMAND_LINE_ONLY:
        if value is False or value == []:
            return None
        raise InputError(
            f"a file cannot {_COMMAND_LINE_ONLY[key]} by itself. It asks for {value!r:.200}; "
            f"if you trust that, give {flag(key)} on the command line"
        )
    if key in _SWEPT:
        several = value if isinstance(value, list) and value else [value]
        return [_place(key, one, folder) for one in several]
    if isinstance(value, list) and key not in ("probe_layers", "lens_layers"):
        raise InputError("it takes one value; a sweep goes over lists of `model` and `dataset`")
    return _place(key, value, folder) if key in _PLACES else checked_option(key, value)


def _place(key: str, value: Any, folder: Path) -> str:
    """A path as seen from here. A name that is no file here or beside the file is the hub's."""
    if not isinstance(value, str) or not value or "\0" in value:
        raise InputError(f"{value!r:.60} is no name or path in quotes")
    if key == "db" and not value.endswith(".duckdb"):  # or it could plant a file of any name
        raise InputError("in a file, the database's name must end in .duckdb")
    path = Path(os.path.normpath(folder / os.path.expanduser(value)))  # noqa: PTH111
    exists = os.path.lexists(path) or os.path.lexists(value)
    is_path = exists or key == "db" or value.startswith(".")
    if value in _NO_PATHS.get(key, ()) or not is_path:
        return value
    shortened = short_path(path)
    return str(path) if shortened in _NO_PATHS.get(key, ()) or shortened[0] == "~" else shortened


def write_experiment(job: Job, folder: Path) -> None:
    """The file that repeats the job's run. One that the user has edited is left as it is."""
    values = job.arguments
    for key in ("signal", "trust_remote_code"):  # they are no part of the id
        values.pop(key, None)
    if "entailment_model" in values:
        values["entailment_model"] = options_of(job.info.settings, "")["entailment_model"]
    for key in values.keys() & _PLACES:
        path = os.path.expanduser(values[key])  # noqa: PTH111, as pathlib raises for "~$a.xlsx"
        if values[key] not in _NO_PATHS.get(key, ()) and os.path.lexists(path):
            values[key] = os.path.relpath(path, folder.resolve())
    lines = [f"# `reslens run --config {EXPERIMENT}` repeats run {job.info.run_id}."]
    if flags := [flag(key) for key in values if key in _COMMAND_LINE_ONLY]:
        lines.append(f"# Give {' and '.join(flags)} on the command line too.")
    if "dataset" in (values.get("dataset"), values.get("shots_from")):
        lines.append('# "dataset" was a table in memory. Save it, and name its file.')
    try:
        write_files(folder, {EXPERIMENT: signed("\n".join([*lines, tomli_w.dumps(values)]))})
    except ReslensError as error:
        _log.warning("%s is not written: %s", EXPERIMENT, error)
