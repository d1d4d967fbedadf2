"""One model on one data set, checked in full before any weights load."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

import pyarrow.compute as pc

from reslens.core.errors import InputError
from reslens.core.options import Settings, run_identity
from reslens.storage.records import RunInfo
from reslens.tasks.data.load import Examples, load_examples
from reslens.tasks.data.source import BUILT_IN, DataSource
from reslens.tasks.models.facts import ModelFacts, model_facts, sharding_tokenizer
from reslens.tasks.models.model_files import ModelFiles
from reslens.tasks.prompts.encoding import PromptEncoder
from reslens.tasks.prompts.sharding import LENS_TOKENS
from reslens.tasks.prompts.template import Template
from reslens.workflows.cluster.hardware import Hardware
from reslens.workflows.cluster.placement import Placement, place, uses_gpus
from reslens.workflows.provenance import command_line, versions
from reslens.workflows.resources import Resources

_CHARACTERS_IN_A_TOKEN = 5


@dataclass(frozen=True)
class Pair:
    """What can be known without knowing the hardware."""

    files: ModelFiles
    facts: ModelFacts
    source: DataSource
    examples: Examples
    settings: Settings
    encoder: PromptEncoder

    @property
    def positions(self) -> int:
        """How many positions the lens reads for an example, at most."""
        return self.settings.max_new_tokens if self.settings.decodes else 1


@dataclass(frozen=True)
class Job:
    pair: Pair
    info: RunInfo
    placement: Placement
    shard_tokens: int


def check_pairs(
    models: Sequence[ModelFiles], sources: Sequence[DataSource], settings: Settings
) -> list[Pair]:
    data = []
    for source in sources:
        examples = load_examples(source)
        template = None
        if settings.template is not None:
            template = Template.parse(settings.template, examples.columns, examples.extra_columns)
        single = settings.kind == "score" and (settings.single_token or examples.single_token)
        data.append((source, examples, replace(settings, single_token=single), template))
    pairs = []
    for files in models:
        facts = model_facts(files)
        tokenizer = sharding_tokenizer(files, facts, settings.chat)
        for source, examples, own, template in data:
            try:
                encoder = PromptEncoder(
                    tokenizer, own, facts.context_length, facts.vocabulary, template
                )
            except InputError as error:
                raise InputError(f"{files.name}: {error}") from error
            pairs.append(Pair(files, facts, source, examples, own, encoder))
    return pairs


def make_job(pair: Pair, dtype: str | None, hardware: Hardware, asked: Resources) -> Job:
    on_gpus = uses_gpus(hardware, asked)
    dtype = dtype or (pair.facts.dtype if on_gpus else "float32")
    # A few seconds of work: little to lose with a replica, and much more than a round trip.
    shard_tokens = asked.shard_tokens or (8192 if on_gpus else 1024) * min(pair.positions, 4)
    table = pair.examples.table
    characters = pc.sum(pc.utf8_length(table["prompt"])).as_py() or 0
    work = characters / _CHARACTERS_IN_A_TOKEN + len(table) * pair.positions * LENS_TOKENS
    placement = place(pair.facts.parameters, dtype, hardware, asked, math.ceil(work / shard_tokens))

    recorded = pair.settings.recorded(dtype)
    data_options = asdict(replace(pair.source, dataset=pair.examples.name))
    data_options["dataset_config"] = data_options.pop("config")
    del data_options["needs_answers"]
    if pair.examples.name in BUILT_IN:
        data_options = {"dataset": pair.examples.name, "limit": pair.source.limit}
    info = RunInfo(
        run_id=run_identity(pair.files.revision, pair.examples.digest, recorded),
        kind=pair.settings.kind,
        model=pair.files.name,
        model_revision=pair.files.revision,
        parameters=pair.facts.parameters,
        n_layers=pair.facts.n_layers,
        dataset=pair.examples.name,
        data_hash=pair.examples.digest,
        settings=recorded | {"limit": pair.source.limit},
        command=command_line(pair.files, pair.settings, dtype, data_options),
        versions=versions(),
        examples=len(table),
    )
    return Job(pair, info, placement, shard_tokens)
