"""One model on one set of examples: what an executor needs, and the run's id and command."""

import os
import platform
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from reslens.core.options import (
    DECLARED,
    DataOptions,
    LensOption,
    ModelOptions,
    Options,
    OwnSignals,
    Settings,
    Shots,
    flag,
)
from reslens.core.plugins import Plugin
from reslens.core.terminal import escape
from reslens.storage.records import RunInfo
from reslens.storage.run_settings import RunSettings
from reslens.tasks.data.example import Data
from reslens.tasks.data.source import BUILT_IN
from reslens.tasks.grading.graders import LABELS
from reslens.tasks.grading.submission import Grader
from reslens.tasks.lens.fitted_file import LensFile
from reslens.tasks.methods.method import Method
from reslens.tasks.models.facts import ModelFacts
from reslens.tasks.models.model_files import ModelFiles
from reslens.tasks.passes.further_pass import Pass
from reslens.tasks.prompts.encoding import PromptEncoder
from reslens.workflows.job.run_id import rule_settings, run_identity

# Options that name a file. Its content is part of a run's id, and its name is only recorded.
_FILE_OPTIONS = ("lens", "shots_from", "entailment_model", "grader")
_PACKAGES = (
    "reslens",
    "torch",
    "transformers",
    "datasets",
    "ray",
    "duckdb",
    "scikit-learn",
    "scipy",
)


@dataclass(frozen=True)
class Model:
    files: ModelFiles
    facts: ModelFacts
    tokenizer: Any
    lens: LensFile | None = None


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
    passes: tuple[Pass, ...]
    grader: Grader
    encoder: PromptEncoder
    # For the run's id: hashes of the files that options name, and what templates add.
    identities: Mapping[str, Any]
    detector_file: str | None = None

    @cached_property
    def info(self) -> RunInfo:
        files, facts, data = self.model.files, self.model.facts, self.data
        decisive = {"dtype": self.options.dtype} | self.method.recorded(self.options)
        decisive |= self.identities
        decisive |= rule_settings(self.rule_versions)
        return RunInfo(
            run_id=run_identity(files.revision, data.digest, decisive),
            kind=self.method.kind,
            model=files.name,
            model_revision=files.revision,
            parameters=facts.parameters,
            n_layers=facts.n_layers,
            dataset=data.name,
            data_hash=data.digest,
            settings=RunSettings.of(decisive | self._notes()),
            command=shlex.join(self._command()),
            versions=versions(),
            examples=len(data.table),
            grading=self._grading(),
        )

    @property
    def rule_versions(self) -> dict[str, int]:
        """Of each rule that decides its rows. Raising one makes the same command a new run."""
        versions = self.encoder.rule_versions | self.method.rule_versions
        for further in self.passes:
            versions |= further.rule_versions
        return versions

    def _grading(self) -> str | None:
        if self.method.labelled:
            return LABELS
        if self.options.grader:
            return self.grader.name
        return self.method.rules_name if self.method.needs_answers else None

    def _notes(self) -> dict[str, Any]:
        """What `runs.settings` holds that is no part of the id."""
        options = self.options
        notes: dict[str, Any] = {}
        for name in _FILE_OPTIONS:
            value = getattr(options, name)
            if value is not None and name in self.identities:
                notes[f"{name}_name"] = Path(_typed(value)).name
        if "entailment_model" in self.identities:  # whole, so that a detector can load it
            notes["entailment_from"] = options.entailment_model
        if self.data.typed_prompt is None:
            notes["limit"] = options.limit
        template = options.template or ""
        in_template = {role: name for role, name in self.data.columns.items() if name in template}
        if set(in_template.values()) - {"prompt"}:
            notes["template_columns"] = in_template
        return notes

    @property
    def arguments(self) -> dict[str, Any]:
        """By option, the plain values that repeat the run."""
        files, data = self.model.files, self.data
        arguments: dict[str, Any] = {"model": files.name}
        if data.typed_prompt is None:
            arguments["dataset"] = data.name
        if files.revision and not files.is_folder:
            arguments["revision"] = files.revision
        reading = "limit" if data.name in BUILT_IN else DataOptions
        groups = (ModelOptions, LensOption, reading, Settings, Shots, OwnSignals)
        chosen = self.options.changed(*groups)
        chosen.pop("revision", None)
        if self.options.grader:  # it takes the place of `--match`, which keeps its default
            chosen.pop("match", None)
        signals = chosen.pop("signal", ())
        if typable := [signal for signal in signals if signal.can_be_typed]:
            chosen["signal"] = typable  # the scores of the others stay with the run all the same
        for name, value in chosen.items():
            is_plain = name == "signal" or isinstance(value, int | float)
            arguments[name] = value if is_plain else _typed(value)
        return arguments | ({"detector": self.detector_file} if self.detector_file else {})

    def _command(self) -> list[str]:
        words = ["reslens", self.method.command]
        for name, value in self.arguments.items():
            words += _typed_option(name, value) if name in DECLARED else [f"--{name}", value]
        if self.data.typed_prompt is not None:
            words += ["--", self.data.typed_prompt]
        return words


def _typed_option(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, bool):
        yield flag(name)
    elif name == "template":
        yield from (flag(name), escape(value))
    elif name == "signal":
        for signal in value:
            yield from (flag(name), _typed(signal))
    else:
        yield from (flag(name), _typed(value))


def _typed(value: Any) -> str:
    """A table that a program gave has no name."""
    return str(value) if isinstance(value, str | int | float | os.PathLike | Plugin) else "dataset"


def versions() -> dict[str, str]:
    installed = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            installed[package] = version(package)
    return installed
