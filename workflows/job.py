"""One model on one set of examples: what an executor needs, and the run's id and command."""

import hashlib
import json
import os
import platform
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import pyarrow as pa

from reslens.core.options import (
    DataOptions,
    LensOption,
    ModelOptions,
    Options,
    Settings,
    Shots,
    flag,
)
from reslens.core.terminal import escape
from reslens.storage.records import RunInfo
from reslens.tasks.data.source import BUILT_IN
from reslens.tasks.lens.fitted_file import LensFile
from reslens.tasks.methods.method import Method
from reslens.tasks.models.facts import ModelFacts
from reslens.tasks.models.model_files import ModelFiles
from reslens.tasks.prompts.encoding import PromptEncoder

_FILES = ("lens", "shots_from", "entailment_model")
_PACKAGES = ("reslens", "torch", "transformers", "datasets", "ray", "duckdb", "scipy")


@dataclass(frozen=True)
class Model:
    files: ModelFiles
    facts: ModelFacts
    tokenizer: Any
    lens: LensFile | None = None


@dataclass(frozen=True)
class Data:
    name: str
    table: pa.Table  # records.EXAMPLES
    digest: str
    columns: Mapping[str, str] = field(default_factory=dict)  # role -> the source's name for it
    extra_columns: Sequence[str] = ()
    argument: str | None = None  # the prompt, where it was typed and not read from a data set

    def holds(self, column: str) -> bool:
        """Whether any example has a value there."""
        return bool(self.table[column].null_count < len(self.table))


@dataclass(frozen=True)
class Workload:
    """What replicas are loaded and sized for."""

    model: Model
    options: Options  # with the method's defaults filled in, and in the end the dtype
    tokens: float  # an estimate of the work
    positions: int  # that the lens reads for each example
    extra_bytes: int = field(default=0, kw_only=True)  # that a replica holds beside the weights


@dataclass(frozen=True)
class Job(Workload):
    data: Data
    method: Method
    encoder: PromptEncoder
    # For the run's id: hashes of the files that options name, and what templates add.
    identities: Mapping[str, Any]
    detector_file: str | None = None

    @cached_property
    def info(self) -> RunInfo:
        files, facts, data = self.model.files, self.model.facts, self.data
        recorded = {"dtype": self.options.dtype} | self.method.recorded(self.options)
        recorded |= self.identities
        named = {name: _name(getattr(self.options, name)) for name in _FILES if name in recorded}
        unhashed: dict[str, Any] = {f"{name}_name": text for name, text in named.items() if text}
        unhashed |= {} if data.argument else {"limit": self.options.limit}
        template = self.options.template or ""
        used = {role: name for role, name in data.columns.items() if name in template}
        unhashed |= {"template_columns": used} if {*used.values()} - {"prompt"} else {}
        return RunInfo(
            run_id=run_identity(files.revision, data.digest, recorded),
            kind=self.method.kind,
            model=files.name,
            model_revision=files.revision,
            parameters=facts.parameters,
            n_layers=facts.n_layers,
            dataset=data.name,
            data_hash=data.digest,
            settings=recorded | unhashed,
            command=shlex.join(self._command()),
            versions=versions(),
            examples=len(data.table),
            grading=self.method.grading,
        )

    def _command(self) -> Iterator[str]:
        files, data = self.model.files, self.data
        yield from ("reslens", self.method.command, "--model", files.name)
        yield from () if data.argument else ("--dataset", data.name)
        reading = "limit" if data.name in BUILT_IN else DataOptions
        groups = (ModelOptions, LensOption, reading, Settings, Shots)
        chosen = {"revision": None} | self.options.changed(*groups)
        chosen["revision"] = None if files.is_folder else files.revision or None
        for name, value in chosen.items():
            if isinstance(value, bool):
                yield flag(name)
            elif value is not None:
                yield from (flag(name), escape(value) if name == "template" else _typed(value))
        yield from ("--detector", self.detector_file) if self.detector_file else ()
        yield from ("--", data.argument) if data.argument else ()


def _typed(value: Any) -> str:
    return str(value) if isinstance(value, str | int | float | os.PathLike) else "dataset"


def _name(value: Any) -> str | None:
    return None if value is None else Path(_typed(value)).name


def run_identity(model_revision: str, data_hash: str, recorded: dict[str, Any]) -> str:
    """The same weights, data and settings give the same id, whatever they are called."""
    decisive = json.dumps([model_revision, data_hash, recorded], sort_keys=True)
    return hashlib.sha256(decisive.encode()).hexdigest()[:12]


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found
