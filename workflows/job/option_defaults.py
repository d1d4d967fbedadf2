"""The defaults that options get from the method, the data, the model or a detector.

Only the dtype is left open, since it depends on the hardware. The executor fills it in.
"""

import logging
import secrets
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from reslens.core.errors import InputError
from reslens.core.option_parsing import parse_options
from reslens.core.options import (
    RUN_OPTIONS,
    Options,
    flag,
)
from reslens.tasks.chat_api.server import require_openai
from reslens.tasks.data.example import Data
from reslens.tasks.detector.detector import Detector, DetectorLike
from reslens.tasks.detector.requirements import sentence_rule_of
from reslens.tasks.methods.all_methods import choose_method
from reslens.tasks.methods.method import METHOD_OPTIONS, Method
from reslens.tasks.prompts.template import Template
from reslens.workflows.job.job import Model

_log = logging.getLogger(__name__)


def settle(kind: str, given: Options, model: Model, data: Data) -> tuple[type[Method], Options]:
    """The method that the options ask for, and the options as the run uses and records them."""
    method = choose_method(kind, given, data.holds("response"))
    refused = given.changed(*method.refuses)
    if refused:
        raise InputError(f"{flag(min(refused))} does not go with the method {method.name!r}")

    values: dict[str, Any] = {"chat": is_chat(given, data)}
    if method.from_server:
        require_openai("--server")
        # The server's model saw a conversation, so one that can be shown it is too.
        needs_template = is_chat(replace(given, thinking=False), data)  # the server's model thinks
        values["chat"] = needs_template or bool(model.tokenizer.chat_template)
    else:
        values["server"] = None  # it may have named the judge's
    if given.judge_model:
        values["judge_server"] = given.judge_server or given.server
    if given.changed("probe_layers", "probe_at"):
        values["probe"] = True
    values["lens_layers"] = _lens_layers(given, model)
    if data.single_token and not given.unlabelled:
        values["single_token"] = True
    if given.samples_text and given.seed is None:
        # With a data set, the same command must resume the same run.
        values["seed"] = 0 if data.typed_prompt is None else secrets.randbelow(2**31)
    values |= method.defaults(replace(given, chat=values["chat"]), model.facts.context_length)
    for name in METHOD_OPTIONS:
        if name not in method.uses:
            values[name] = getattr(Options, name)
    settled = replace(given, **values)

    if given.max_new_tokens and not settled.max_new_tokens and not method.free_text:
        _log.warning("--max-new-tokens is ignored, as no reply is written; --match text writes one")
    _check(settled, model, data)
    return method, settled


def is_chat(options: Options, data: Data) -> bool:
    return options.chat or bool(options.system) or options.thinking or data.holds("messages")


def _lens_layers(options: Options, model: Model) -> str:
    """In one spelling, so that the same layers give the same run id."""
    if options.lens_layers in ("all", "final"):
        return options.lens_layers
    n_layers = model.facts.n_layers
    layers = options.layers_read(n_layers)
    if layers[-1] > n_layers:
        raise InputError(
            f"--lens-layers {layers[-1]}: the layers of {model.files.name} are 0 (the embedding) "
            f"to {n_layers}"
        )
    if len(layers) == 1:
        return "final"
    return "all" if len(layers) > n_layers else ",".join(map(str, layers))


def _check(options: Options, model: Model, data: Data) -> None:
    length = model.facts.context_length
    if length and not options.server and (options.max_new_tokens or 0) > length:
        raise InputError(
            f"--max-new-tokens {options.max_new_tokens} is past {model.files.name}'s context "
            f"length of {length}, which holds the prompt too"
        )
    if options.changed("choice_score") and not options.choices_column:
        raise InputError("--choice-score goes with --choices-column")
    if options.server and data.holds("response"):
        raise InputError(f"--server-model would write answers, but {data.name} has given ones")
    if options.judge_model and options.unlabelled:
        raise InputError("--match judge compares with accepted answers, and --unlabelled has none")
    if (options.grader or options.judge_model) and data.has_labels:
        grader = "--grader" if options.grader else "--match judge"
        labels = "--label-column" if options.label_column else "--spans-column"
        raise InputError(f"{grader} and {labels} would both say what is correct; give one")
    if data.typed_prompt is None:
        _refuse_placeholders("text", options, data, "use `reslens run --response-column`")
        _refuse_placeholders("system", options, data, "fill it in --template, or double its braces")


def _refuse_placeholders(name: str, options: Options, data: Data, remedy: str) -> None:
    text = Template.of(getattr(options, name) or "", data.columns, data.extra_columns)
    for placeholder in text.placeholders():
        if text.path(placeholder):
            raise InputError(
                f"{flag(name)} is the same for every row, so {{{placeholder}}} would be read as it "
                f"stands; {remedy}"
            )


def with_options_of(
    detector: Detector, given: Options, names: Collection[str] = RUN_OPTIONS
) -> Options:
    """Those of `names` that the detector was fitted under, where the user has not chosen others."""
    fitted_under = detector.run_options()
    # An entailment model is only accepted beside a context, whose column is the user's to name.
    brought = parse_options(**fitted_under, context_column="context")
    values = {name: getattr(brought, name) for name in fitted_under if name in names}
    if given.grader:  # it takes the place of a rule
        values.pop("match", None)
    return replace(given, **values | given.changed(*values))


def under_rule_of(detector: Detector | None, data: Data) -> Data:
    """So that the answers are split and judged as those were that the detector was fitted to."""
    if detector is None or detector.of_sentences is None:
        return data
    return replace(data, sentence_rule=sentence_rule_of(detector.settings))


def refuse_flags_in_free_text(detector: DetectorLike) -> None:
    """Many continuations are right, so a detector of wrong answers would flag most of them."""
    if detector is not None:
        raise InputError(
            "`generate` takes no detector, as free text has no one right token; use "
            "`reslens run --unlabelled --detector` or `Lens.score` for answers, or `reslens verify`"
        )
