"""From a verifier's examples to the rows that its detector reads, as a run would store them."""

import threading
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from reslens.core.options import Options
from reslens.storage.records import PREDICTIONS, SENTENCES, SKIPPED, Rows, table_of
from reslens.tasks.data.example import Example
from reslens.tasks.detector.detector import Detector
from reslens.tasks.models.entailment import EntailmentModel, locate_entailment_model
from reslens.tasks.models.model_files import locate_model
from reslens.tasks.models.model_hub import fetch_weights
from reslens.tasks.passes.claim_support import SplitAnswer, support_of
from reslens.tasks.prompts.reply_form import ReplyForm
from reslens.tasks.prompts.sharding import make_shards
from reslens.tasks.prompts.template import Template
from reslens.tasks.sentences.evidence import CONTEXT_TOO_LONG, MAX_CONTEXT_CHARACTERS
from reslens.tasks.sentences.markdown import split_answer
from reslens.tasks.sentences.splitting import TextSpan
from reslens.workflows.job.in_process import InProcess
from reslens.workflows.job.job_data import given_data
from reslens.workflows.job.option_defaults import under_rule_of
from reslens.workflows.job.preparation import detector_for

MAX_ANSWER_CHARACTERS = 50_000
_BATCH_TOKENS = 8192


class ModelRows:
    """For a detector that reads a language model. A replica makes the passes that it needs."""

    def __init__(self, detector: Detector, options: Options) -> None:
        files = locate_model(detector.model, options.revision, options.trust_remote_code)
        in_process = InProcess.load(files, options)
        columns = replace(
            given_data([]),
            columns=_roles(detector),
            extra_columns=other_columns(detector),
            by_sentence=detector.of_sentences is not None,
        )
        self._replica = in_process.replica
        self._job = in_process.job("score", under_rule_of(detector, columns), options)
        detector_for(self._job, detector, warnings.warn)

    def __call__(self, examples: Sequence[Example]) -> Rows:
        job = self._job
        sharded = make_shards(given_data(examples).table, job.encoder, _BATCH_TOKENS)
        scored = [self._replica.score(shard, job.method, job.passes) for shard in sharded.shards]
        self._replica.forget_preamble()
        counts: Counter[str] = sum((shard.warnings for shard in scored), Counter())
        for sentence, count in counts.items():
            warnings.warn(sentence.format(count=count), stacklevel=1)
        return Rows.concat([Rows(skipped=sharded.skipped), *(shard.rows for shard in scored)])


class ClaimRows:
    """For a detector that reads only claims. It needs no language model."""

    def __init__(self, options: Options) -> None:
        from reslens.tasks.models.devices import pick_device

        device = pick_device(options.device)
        files = locate_entailment_model(str(options.entailment_model), options.trust_remote_code)
        if not files.is_folder:
            fetch_weights(files.location, files.commit)
        self._model = EntailmentModel(files, device, options.dtype or "float32")
        self._lock = threading.Lock()  # a tokenizer serves one thread at a time

    def __call__(self, examples: Sequence[Example]) -> Rows:
        with self._lock:
            return claim_rows(examples, self._model)


def claim_rows(examples: Sequence[Example], model: EntailmentModel | None) -> Rows:
    """Each example's id is its index."""
    predictions, sentences, skipped, answers = [], [], [], []
    for example_id, example in enumerate(examples):
        _, text, thought = ReplyForm().split(example.response or "", is_checked=True)
        context, row = example.context or "", {"example_id": example_id}
        if reason := _why_unchecked(text, context):
            skipped.append(row | {"reason": reason})
            continue
        spans = split_answer(text) or [TextSpan(0, len(text))]
        answers.append(SplitAnswer(text, spans, context, example.prompt))
        texts = {"context": context, "emitted": text, "thinking": thought.strip() or None}
        predictions.append(row | texts)
        sentences += [
            row
            | {
                "sentence": number,
                "start_char": start,
                "end_char": end,
                "text": text[start:end],
            }
            for number, (start, end) in enumerate(spans)
        ]
    supports = support_of(answers, model)
    judged = [row | support.columns for row, support in zip(sentences, supports, strict=True)]
    return Rows(
        predictions=table_of(PREDICTIONS, predictions),
        sentences=table_of(SENTENCES, judged),
        skipped=table_of(SKIPPED, skipped),
    )


def _why_unchecked(answer: str, context: str) -> str | None:
    if not answer.strip():
        return "the answer is empty"
    if len(answer) > MAX_ANSWER_CHARACTERS:
        return f"the answer has over {MAX_ANSWER_CHARACTERS:,} characters"
    return CONTEXT_TOO_LONG if len(context) > MAX_CONTEXT_CHARACTERS else None


def other_columns(detector: Detector) -> list[str]:
    """Those that its template names, beside the question, the context and the response."""
    template = Template.of(detector.settings.get("template") or "", _roles(detector), ())
    return template.unknown_columns()


def _roles(detector: Detector) -> dict[str, str]:
    """The columns that a request always has, by the names that the template knows them by."""
    roles = {"prompt": "prompt", "response": "response"}
    if detector.needs_context:
        roles["context"] = "context"
    names = detector.settings.get("template_columns") or {}
    return {role: names.get(role, default) for role, default in roles.items()}
