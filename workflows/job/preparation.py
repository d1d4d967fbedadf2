"""From a model, examples and options to a job, refusing what cannot work before weights load."""

import hashlib
import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pyarrow.compute as pc

from reslens.core.errors import InputError
from reslens.core.options import Options, Settings
from reslens.tasks.data.example import Data, examples_of
from reslens.tasks.data.source import DataSource
from reslens.tasks.detector.detector import Detector
from reslens.tasks.grading.graders import grader_for
from reslens.tasks.lens.fitted_file import LensFile, locate_lens
from reslens.tasks.methods.method import Method
from reslens.tasks.models.facts import ModelFacts
from reslens.tasks.models.model_files import ModelFiles
from reslens.tasks.passes.all_passes import prepare_passes
from reslens.tasks.passes.further_pass import Setup
from reslens.tasks.prompts.encoded import Skipped
from reslens.tasks.prompts.encoding import PromptEncoder
from reslens.tasks.prompts.sharding import LENS_TOKENS
from reslens.tasks.prompts.shots import Shot, shots_of
from reslens.tasks.prompts.template import Template, UnfilledError
from reslens.tasks.sentences.alignment import SENTENCE_RULE
from reslens.workflows.job.job import Job, Model
from reslens.workflows.job.job_data import with_rule_for_answers
from reslens.workflows.job.option_defaults import settle

_CHARACTERS_IN_A_TOKEN = 5
_BATCH_ROWS = 64
_log = logging.getLogger(__name__)


def make_job(kind: str, model: Model, data: Data, given: Options, dataset: Any = None) -> Job:
    """`kind` is "score" for `reslens run`, and "generate" for free text.

    `dataset` is where `data` came from, and so where shots come from unless an option says.
    """
    method_class, options = settle(kind, with_rule_for_answers(given, data), model, data)
    method = method_class(
        _replica_settings(options, data),
        labelled=data.has_labels,
        has_contexts=data.has_contexts,
        by_sentence=data.by_sentence or data.has_contexts or data.holds("spans"),
        context_length=model.facts.context_length,
    )
    template = _template(options, data)
    shots = _shots(options, dataset) if options.shots else []
    limits = (model.facts.context_length, model.facts.vocabulary)
    try:
        encoder = PromptEncoder(model.tokenizer, method, *limits, template, shots)
    except InputError as error:
        raise InputError(f"{model.files.name}: {error}") from error
    encoder.check(data.table)
    method = encoder.informing(method)
    by_sentence = method.splits_answers(data.table)
    passes = prepare_passes(
        Setup(
            options,
            method,
            encoder,
            model.facts,
            data.has_contexts,
            by_sentence,
            data.sentence_rule or SENTENCE_RULE,
        )
    )
    encoder = encoder.leaving_room_for([further.cost for further in passes])
    method = replace(method, tokens_after_answer=encoder.tokens_after_answer)
    if given.max_new_tokens and method.new_tokens:
        _check_room(encoder, model, data)
    if options.signal:
        from reslens.tasks.analysis.plugin_signals import check_signal_names

        check_signal_names(options.signal)

    grader = grader_for(method.rules, options)
    identities = _identities(options, model, shots)
    identities |= grader.identities | encoder.identities
    for further in passes:
        identities |= further.identities
    if options.entailment_model and "entailment_model" not in identities:
        raise InputError(
            f"--entailment-model has nothing to judge under the method {method.name!r}"
        )
    return Job(
        model=model,
        options=options,
        tokens=_estimated_work(data, method),
        positions=method.positions,
        extra_bytes=max((further.model_bytes for further in passes), default=0),
        data=data,
        method=method,
        passes=passes,
        grader=grader,
        encoder=encoder,
        identities=identities,
    )


def detector_for(
    job: Job, detector: Detector | None, warn: Callable[[str], None]
) -> Detector | None:
    """The detector as this job uses it. One for another model is refused."""
    if detector is None:
        return None
    if detector.needs_context and not job.data.has_contexts:
        raise InputError("the detector checks answers against a context; give --context-column")
    for caveat in detector.caveats(job.info):
        warn(caveat)
    return detector


def lens_for(options: Options, files: ModelFiles, facts: ModelFacts) -> LensFile | None:
    if options.lens is None:
        return None
    return locate_lens(options.lens, files, facts.n_layers, facts.width)


def _replica_settings(options: Options, data: Data) -> Settings:
    system = Template.of(options.system or "", data.columns, data.extra_columns).unescaped()
    # A user's grader stays in the driver, since a worker may lack its file.
    grader = options.grader.name if options.grader else None
    return Settings.within(options, system=system or None, grader=grader)


def _identities(options: Options, model: Model, shots: Sequence[Shot]) -> dict[str, Any]:
    identities: dict[str, Any] = {}
    if model.lens:
        identities["lens"] = model.lens.digest
    if shots:
        identities["shots"] = options.shots
        identities["shots_from"] = hashlib.sha256(json.dumps(shots).encode()).hexdigest()[:16]
    return identities


def _estimated_work(data: Data, method: Method) -> float:
    """In tokens, before any text is tokenised."""

    def tokens_in(column: str) -> float:
        characters = pc.sum(pc.utf8_length(data.table[column])).as_py() or 0
        return characters / _CHARACTERS_IN_A_TOKEN

    for_each_example = method.positions * LENS_TOKENS + method.settings.samples
    given = tokens_in("context") + tokens_in("prompt") + tokens_in("response") * LENS_TOKENS
    return given + len(data.table) * for_each_example


def _check_room(encoder: PromptEncoder, model: Model, data: Data) -> None:
    """A length of reply that leaves room for no prompt is refused. One long prompt is skipped."""
    too_long = []
    for batch in data.table.to_batches(_BATCH_ROWS):
        for result in encoder.encode(examples_of(batch)):
            if not isinstance(result, Skipped):
                return
            if "--max-new-tokens" in result.reason:
                too_long.append(result.reason)
    if too_long:
        advice = f"lower --max-new-tokens, which leaves {model.files.name} room for no prompt"
        raise InputError(f"{advice}. The first is {too_long[0]}")


def _template(options: Options, data: Data) -> Template | None:
    """One that no row can fill is refused. A single such row is skipped later."""
    if options.template is None:
        return None
    template = Template.parse(
        options.template, data.columns, data.extra_columns, data.source_columns
    )
    first_failure = None
    for batch in data.table.to_batches(_BATCH_ROWS):
        for example in examples_of(batch):
            try:
                template.fill(example)
            except UnfilledError as error:
                first_failure = first_failure or error
            else:
                return template
    if first_failure:
        raise InputError(str(first_failure).replace("this row", f"any row of {data.name}"))
    return template


def _shots(options: Options, dataset: Any) -> list[Shot]:
    from reslens.tasks.data.load import load_examples

    from_the_run = options.shots_from is None
    if from_the_run and dataset is None:
        raise InputError("--shots needs --shots-from here")
    source = DataSource.within(
        options,
        dataset=dataset if from_the_run else options.shots_from,
        as_shots=True,
        unlabelled=False,
        limit=options.shots,
        split=options.shots_split or options.split,
    )
    try:
        data = load_examples(source)
        if options.unlabelled or not from_the_run:  # or the run has given the same warnings
            for warning in data.warnings:
                _log.warning("--shots: %s", warning)
        if len(data.table) < options.shots:
            raise InputError(f"{data.name} has only {len(data.table)} rows")
        return shots_of(examples_of(data.table), _template(options, data), options.verbatim)
    except InputError as error:
        raise InputError(f"--shots {options.shots}: {error}") from error
