"""One model on one set of examples: all that any executor needs, checked before weights load."""

import hashlib
import json
import os
import platform
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from reslens.core.errors import InputError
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
from reslens.tasks.data.source import BUILT_IN, DataSource
from reslens.tasks.lens.fitted_file import LensFile, locate_lens
from reslens.tasks.methods.meaning import entailment_label
from reslens.tasks.methods.method import Method
from reslens.tasks.methods.registry import choose_method
from reslens.tasks.models.facts import ModelFacts
from reslens.tasks.models.model_files import ModelFiles, locate_model
from reslens.tasks.prompts.encoding import PromptEncoder, shots_of
from reslens.tasks.prompts.sharding import LENS_TOKENS
from reslens.tasks.prompts.template import Template, UnfilledError

_CHARACTERS_IN_A_TOKEN = 5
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
    # What stands in the run's id for a file that an option names, and what the chat template adds.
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


def make_job(kind: str, model: Model, data: Data, options: Options, dataset: Any = None) -> Job:
    """`kind` is "score" for `reslens run`, and "generate" for free text.

    `dataset` is where `data` came from, and so where shots come from unless an option says.
    """
    options = replace(options, chat=is_chat(options, data))
    # Conversations that end with the assistant's turn are given answers too.
    asked = replace(options, response_column="") if data.holds("response") else options
    chosen = choose_method(kind, asked)
    options = chosen.settle(options, model.facts.context_length)
    method = chosen(Settings.within(options), labelled="label" in data.columns)
    _check(method, options, model, data)
    template = _template(options, data)

    identities: dict[str, Any] = {"lens": model.lens.digest} if model.lens else {}
    shots = _shots(options, dataset) if options.shots else []
    if shots:
        digest = hashlib.sha256(json.dumps(shots).encode()).hexdigest()[:16]
        identities |= {"shots": options.shots, "shots_from": digest}
    if options.entailment_model:
        judge = locate_model(options.entailment_model, None, options.trust_remote_code)
        entailment_label(judge)
        method, identities["entailment_model"] = replace(method, judge=judge), judge.revision
    limits = (model.facts.context_length, model.facts.vocabulary)
    try:
        encoder = PromptEncoder(model.tokenizer, method, *limits, template, shots)
        identities |= encoder.chat.recorded if encoder.chat else {}
    except InputError as error:
        raise InputError(f"{model.files.name}: {error}") from error

    characters = pc.sum(pc.utf8_length(data.table["prompt"])).as_py() or 0
    answers = pc.sum(pc.utf8_length(data.table["response"])).as_py() or 0
    tokens = (characters + answers * LENS_TOKENS) / _CHARACTERS_IN_A_TOKEN
    tokens += len(data.table) * (method.positions * LENS_TOKENS + options.samples)
    method = replace(method, cues=encoder.cues)
    return Job(model, options, tokens, method.positions, data, method, encoder, identities)


def lens_for(options: Options, files: ModelFiles, facts: ModelFacts) -> LensFile | None:
    if options.lens is None:
        return None
    return locate_lens(options.lens, files, facts.n_layers, facts.width)


def is_chat(options: Options, data: Data) -> bool:
    return options.chat or bool(options.system) or options.thinking or data.holds("messages")


def _check(method: Method, options: Options, model: Model, data: Data) -> None:
    length = model.facts.context_length
    if length and (options.max_new_tokens or 0) > length:
        raise InputError(
            f"--max-new-tokens {options.max_new_tokens} is past {model.files.name}'s context "
            f"length of {length}, which holds the prompt too"
        )
    if options.changed("choice_score") and not options.choices_column:
        raise InputError("--choice-score goes with --choices-column")
    remedies = {
        "text": "use `reslens run --response-column`",
        "system": "only --template is filled",
    }
    for name, remedy in remedies.items():
        text = Template.of(getattr(options, name) or "", data.columns, data.extra_columns)
        if not data.argument and (named := [f for f in text.placeholders() if text.path(f)]):
            raise InputError(
                f"{flag(name)} is the same for every row, so {{{named[0]}}} would be read as it "
                f"stands; {remedy}"
            )


def _template(options: Options, data: Data) -> Template | None:
    """One that no row can fill is refused. A single such row is skipped later."""
    if options.template is None:
        return None
    template = Template.parse(options.template, data.columns, data.extra_columns)
    failure = None
    for batch in data.table.to_batches(256):
        for row in batch.to_pylist():
            try:
                template.fill(row)
            except UnfilledError as error:
                failure = failure or error
            else:
                return template
    if failure:
        raise InputError(str(failure).replace("this row", f"any row of {data.name}"))
    return template


def _shots(options: Options, dataset: Any) -> list[tuple[str, str]]:
    from reslens.tasks.data.load import load_examples

    own = options.shots_from is None
    if own and dataset is None:
        raise InputError("--shots needs --shots-from here")
    source = DataSource.within(options, dataset=dataset if own else options.shots_from)
    source = replace(source, limit=options.shots, split=options.shots_split or options.split)
    if not own:  # worked examples have answers, whatever the examples after them have
        source = replace(source, unlabelled=False, response_column=None, label_column=None)
        source = replace(source, group_column=None)
    try:
        found = load_examples(source)
        data = Data(found.name, found.table, found.digest, found.columns, found.extra_columns)
        if len(data.table) < options.shots:
            raise InputError(f"{data.name} has only {len(data.table)} rows")
        return shots_of(data.table.to_pylist(), _template(options, data))
    except InputError as error:
        raise InputError(f"--shots {options.shots}: {error}") from error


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
