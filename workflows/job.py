"""One model on one set of examples: all that any executor needs, checked before weights load."""

import hashlib
import json
import platform
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from reslens.core.errors import InputError
from reslens.core.options import DataOptions, ModelOptions, Options, Settings, flag
from reslens.core.terminal import escape
from reslens.storage.records import RunInfo
from reslens.tasks.data.source import BUILT_IN
from reslens.tasks.lens.fitted_file import LensFile
from reslens.tasks.methods.method import Method
from reslens.tasks.methods.registry import choose_method
from reslens.tasks.models.facts import ModelFacts
from reslens.tasks.models.model_files import ModelFiles
from reslens.tasks.prompts.encoding import PromptEncoder
from reslens.tasks.prompts.sharding import LENS_TOKENS
from reslens.tasks.prompts.template import Template

_CHARACTERS_IN_A_TOKEN = 5
_PACKAGES = ("reslens", "torch", "transformers", "datasets", "ray", "duckdb", "scikit-learn")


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
    detector_file: str | None = None

    @cached_property
    def info(self) -> RunInfo:
        files, facts, data = self.model.files, self.model.facts, self.data
        recorded = {"dtype": self.options.dtype} | self.method.recorded(self.options)
        return RunInfo(
            run_id=run_identity(files.revision, data.digest, recorded),
            kind=self.method.kind,
            model=files.name,
            model_revision=files.revision,
            parameters=facts.parameters,
            n_layers=facts.n_layers,
            dataset=data.name,
            data_hash=data.digest,
            settings=recorded | ({} if data.argument else {"limit": self.options.limit}),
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
        chosen = {"revision": None} | self.options.changed(ModelOptions, reading, Settings)
        chosen["revision"] = None if files.is_folder else files.revision or None
        for name, value in chosen.items():
            if isinstance(value, bool):
                yield flag(name)
            elif value is not None:
                yield from (flag(name), escape(value) if name == "template" else str(value))
        yield from ("--detector", self.detector_file) if self.detector_file else ()
        yield from ("--", data.argument) if data.argument else ()


def make_job(kind: str, model: Model, data: Data, options: Options) -> Job:
    """`kind` is "score" for `reslens run`, and "generate" for free text."""
    chosen = choose_method(kind, options)
    options = chosen.settle(options)
    method = chosen(Settings.within(options))
    method.rules  # noqa: B018 (refuses an unknown grader)
    template = None
    if options.template is not None:
        template = Template.parse(options.template, data.columns, data.extra_columns)
    limits = (model.facts.context_length, model.facts.vocabulary)
    try:
        encoder = PromptEncoder(model.tokenizer, method, *limits, template)
    except InputError as error:
        raise InputError(f"{model.files.name}: {error}") from error
    characters = pc.sum(pc.utf8_length(data.table["prompt"])).as_py() or 0
    tokens = characters / _CHARACTERS_IN_A_TOKEN + len(data.table) * method.positions * LENS_TOKENS
    return Job(model, options, tokens, method.positions, data, method, encoder)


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
