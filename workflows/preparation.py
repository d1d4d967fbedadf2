"""From a model, examples and options to a job, refusing what cannot work before weights load."""

import hashlib
import json
import logging
from dataclasses import replace
from typing import Any

import pyarrow.compute as pc

from reslens.core.errors import InputError
from reslens.core.options import (
    Options,
    Settings,
    flag,
)
from reslens.tasks.data.source import DataSource
from reslens.tasks.lens.fitted_file import LensFile, locate_lens
from reslens.tasks.methods.meaning import entailment_label
from reslens.tasks.methods.registry import choose_method
from reslens.tasks.models.facts import ModelFacts
from reslens.tasks.models.model_files import ModelFiles, locate_model
from reslens.tasks.prompts.encoding import PromptEncoder, Shot, shots_of
from reslens.tasks.prompts.sharding import LENS_TOKENS
from reslens.tasks.prompts.template import Template, UnfilledError
from reslens.workflows.job import Data, Job, Model

_CHARACTERS_IN_A_TOKEN = 5
_log = logging.getLogger(__name__)


def make_job(kind: str, model: Model, data: Data, options: Options, dataset: Any = None) -> Job:
    """`kind` is "score" for `reslens run`, and "generate" for free text.

    `dataset` is where `data` came from, and so where shots come from unless an option says.
    """
    options = replace(options, chat=is_chat(options, data))
    # Conversations that end with the assistant's turn are given answers too.
    asked = replace(options, response_column="") if data.holds("response") else options
    chosen = choose_method(kind, asked)
    options = chosen.settle(options, model.facts.context_length)
    if asked.max_new_tokens and not options.max_new_tokens and not chosen.free_text:
        _log.warning("--max-new-tokens is ignored, as no reply is written; --match text writes one")
    _check(options, model, data)
    system = Template.of(options.system or "", data.columns, data.extra_columns).unescaped()
    settings = Settings.within(options, system=system or None)
    method = chosen(settings, labelled="label" in data.columns)
    template = _template(options, data)

    identities: dict[str, Any] = {"lens": model.lens.digest} if model.lens else {}
    if template and not set(template.placeholders()) <= set(template.roles):
        identities["template_parts"] = True  # the first release sent `{choices[0]}` as it stood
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
    if asked.max_new_tokens and method.new_tokens:
        _check_room(encoder, model, data)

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


def _check(options: Options, model: Model, data: Data) -> None:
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
        "system": "fill it in --template, or double its braces",
    }
    for name, remedy in remedies.items():
        text = Template.of(getattr(options, name) or "", data.columns, data.extra_columns)
        if not data.argument and (named := [f for f in text.placeholders() if text.path(f)]):
            raise InputError(
                f"{flag(name)} is the same for every row, so {{{named[0]}}} would be read as it "
                f"stands; {remedy}"
            )


def _check_room(encoder: PromptEncoder, model: Model, data: Data) -> None:
    """A length of reply that leaves room for no prompt is refused. One long prompt is skipped."""
    reasons = []
    for batch in data.table.to_batches(64):
        reasons += [one.reason or "" for one in encoder.encode(batch.to_pylist())]
        if not all(reasons):
            return
    if cause := next((reason for reason in reasons if "--max-new-tokens" in reason), None):
        advice = f"lower --max-new-tokens, which leaves {model.files.name} room for no prompt"
        raise InputError(f"{advice}. The first is {cause}")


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


def _shots(options: Options, dataset: Any) -> list[Shot]:
    from reslens.tasks.data.load import load_examples

    own = options.shots_from is None
    if own and dataset is None:
        raise InputError("--shots needs --shots-from here")
    dataset = dataset if own else options.shots_from
    source = DataSource.within(options, dataset=dataset, as_shots=True, unlabelled=False)
    source = replace(source, limit=options.shots, split=options.shots_split or options.split)
    try:
        found = load_examples(source)
        for warning in () if own and not options.unlabelled else found.warnings:
            _log.warning("--shots: %s", warning)
        data = Data(found.name, found.table, found.digest, found.columns, found.extra_columns)
        if len(data.table) < options.shots:
            raise InputError(f"{data.name} has only {len(data.table)} rows")
        return shots_of(data.table.to_pylist(), _template(options, data))
    except InputError as error:
        raise InputError(f"--shots {options.shots}: {error}") from error
