"""From a verifier's examples to the rows that its detector reads, as a run would store them."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from reslens.core.options import Options
from reslens.storage.records import Rows
from reslens.tasks.data.example import Example
from reslens.tasks.detector.detector import Detector
from reslens.tasks.models.model_files import locate_model
from reslens.tasks.prompts.sharding import make_shards
from reslens.tasks.prompts.template import Template
from reslens.workflows.job.in_process import InProcess
from reslens.workflows.job.job_data import given_data
from reslens.workflows.job.option_defaults import under_rule_of
from reslens.workflows.job.preparation import detector_for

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
        _warn(sum((shard.warnings for shard in scored), Counter()))
        return Rows.concat([Rows(skipped=sharded.skipped), *(shard.rows for shard in scored)])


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


def _warn(counts: Counter[str]) -> None:
    for sentence, count in (+counts).items():
        warnings.warn(sentence.format(count=count), stacklevel=2)
