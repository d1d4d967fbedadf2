"""`reslens fit-lens`: a least-squares lens, summed and then tested on a run's replicas."""

import logging
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from reslens.core.errors import InputError, ReslensError
from reslens.core.files import claim, claim_files, is_lens_file, write_files
from reslens.core.option_parsing import parse_options, taking
from reslens.core.options import DEFAULT_MODEL, DTYPES, FIT_OPTIONS, Options
from reslens.core.progress import Progress, showing_progress
from reslens.tasks.data.built_in import built_in_table
from reslens.tasks.data.formats.open_table import open_table
from reslens.tasks.data.source import BUILT_IN, DataSource, listing, refusal
from reslens.tasks.lens import fit_regression, fit_tasks
from reslens.tasks.lens.fitted_file import LensFile, save_lens
from reslens.tasks.models.facts import ModelFacts, model_facts, sharding_tokenizer
from reslens.tasks.models.model_files import locate_model
from reslens.workflows.cluster.executor import OnRay
from reslens.workflows.job.job import Model, Workload
from reslens.workflows.job.scoring import Executor

PathLike = str | os.PathLike[str]
_log = logging.getLogger(__name__)
_DEFAULT_TOKENS = 50_000
_LEAST_SUMS_BYTES = 2**30  # unless --work-memory says


@dataclass(frozen=True)
class FittedLens:
    """A lens that was fitted and written. It serves as its path: `Lens(model, lens=fitted)`."""

    path: Path
    figure: Path
    model: str
    tokens: int
    held_out_tokens: int
    kl: pa.Table  # for each layer: `before` and `after`, and the `standard_error` of `after`

    def __fspath__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class LensFitJob(Workload):
    out: Path
    batches: list[fit_regression.Batch]
    held_out: fit_regression.Batch
    held_out_tokens: int
    layers_at_once: int


@taking(FIT_OPTIONS)
def fit_lens(
    model: PathLike = DEFAULT_MODEL,
    dataset: Any = None,
    out: PathLike | None = None,
    *,
    progress: bool = True,
    **options: Any,
) -> FittedLens:
    """What `reslens fit-lens` does. `dataset` is plain text, or any data set with a text column."""
    return fit_on_ray(model, dataset, out, parse_options(FIT_OPTIONS, **options), progress)


def fit_on_ray(
    model: PathLike, dataset: Any, out: PathLike | None, options: Options, shown: bool = True
) -> FittedLens:
    with showing_progress(shown) as progress, OnRay(options, progress) as executor:
        progress.stage("checking the model and the text")
        job = with_layer_groups(executor.with_dtype(check_fit(model, dataset, out, options)))
        if problem := executor.placement(job).problem:
            raise ReslensError(f"{model}: {problem}")
        return run_fit(job, executor, executor.shard_tokens(job), progress)


def check_fit(model: PathLike, dataset: Any, out: PathLike | None, options: Options) -> LensFitJob:
    """All that can be refused before any weights load."""
    if dataset is None:
        raise InputError("--dataset is missing: give a text file, or a data set with a text column")
    files = locate_model(model, options.revision, options.trust_remote_code)
    if out is None:
        out = f"{Path(files.location).name}.lens.safetensors"
    path = Path(out).expanduser()
    claim(path, is_lens_file, "a lens")
    claim_files(path.parent, [f"{path.stem}.kl.png", f"{path.stem}.kl.pdf"])

    facts = model_facts(files)
    wanted_tokens = _wanted_tokens(options, facts)
    tokenizer = sharding_tokenizer(files, facts, chat=False)
    texts = running_text(DataSource.within(options, dataset=dataset, needs_answers=False))
    tokens_to_read = wanted_tokens + fit_regression.FOLLOWING_TOKENS
    ids = fit_regression.first_tokens(texts, tokenizer, facts.vocabulary, tokens_to_read)
    fitted_tokens, held_out_tokens = _split_tokens(len(ids), wanted_tokens, facts)
    batches, held_out = fit_regression.cut_spans(
        ids, fitted_tokens, facts.bos_token_id, facts.context_length
    )
    return LensFitJob(
        Model(files, facts, tokenizer),
        options,
        fitted_tokens,
        1,
        out=path,
        batches=batches,
        held_out=held_out,
        held_out_tokens=held_out_tokens,
        layers_at_once=facts.n_layers,
    )


def _wanted_tokens(options: Options, facts: ModelFacts) -> int:
    least = fit_regression.least_tokens(facts.width)
    wanted = options.tokens or max(_DEFAULT_TOKENS, 4 * least)
    if wanted < least:
        raise InputError(
            f"--tokens {wanted} is too few: "
            f"a model of width {facts.width:,} needs at least {least:,}"
        )
    return wanted


def _split_tokens(available: int, wanted: int, facts: ModelFacts) -> tuple[int, int]:
    """How many tokens to fit, and how many to hold out."""
    least = fit_regression.least_tokens(facts.width)
    needed = least + fit_regression.held_out_tokens(least)
    if available < needed:
        raise InputError(
            f"too little text: it has {available:,} tokens, and a model of width {facts.width:,} "
            f"needs at least {needed:,}: {least:,} to fit, and the rest to hold out"
        )
    held_out = fit_regression.held_out_tokens(wanted)
    if available >= wanted + held_out:
        return wanted, held_out
    held_out = fit_regression.held_out_tokens(available * 8 // 9)
    enough = available - held_out
    _log.warning("the text is enough to fit %s tokens, not %s", f"{enough:,}", f"{wanted:,}")
    return min(wanted, enough), held_out


def with_layer_groups(job: LensFitJob) -> LensFitJob:
    """As many layers at once as their sums have room for. Each such group reads the text anew."""
    facts, dtype = job.model.facts, str(job.options.dtype)
    weights = min(facts.weight_bytes(dtype), job.options.most_weight_bytes or math.inf)
    room = job.options.work_bytes or max(_LEAST_SUMS_BYTES, int(weights) // 6)
    layer_bytes = fit_regression.layer_bytes(facts.width)
    n_groups = math.ceil(facts.n_layers / max(1, room // layer_bytes))
    layers_at_once = math.ceil(facts.n_layers / n_groups)
    if n_groups > 1:
        _log.warning(
            "the text is read %d times, as the sums of all layers take %d MB; "
            "--work-memory sets their room",
            n_groups,
            math.ceil(layer_bytes * facts.n_layers / 2**20),
        )
    lens_bytes = facts.n_layers * facts.width**2 * DTYPES[dtype]  # later takes the sums' place
    extra_bytes = max(layers_at_once * layer_bytes, lens_bytes)
    return replace(job, layers_at_once=layers_at_once, extra_bytes=extra_bytes)


def run_fit(
    job: LensFitJob, executor: Executor, shard_tokens: int, progress: Progress
) -> FittedLens:
    shard_sums = _sum_shards(job, executor, shard_tokens, progress)
    lens = fit_regression.solve(job.out.name, shard_sums, sum(batch.size for batch in job.batches))
    tokens = int(job.tokens)
    save_lens(job.out, lens, job.model.files, {"tokens": tokens, "dtype": job.options.dtype})
    progress.stage("testing the lens on the held-out text")
    kl = _held_out_kl(job, executor, lens)
    figure = _write_figure(job.out, kl)
    return FittedLens(job.out, figure, job.model.files.name, tokens, job.held_out_tokens, kl)


def _sum_shards(
    job: LensFitJob, executor: Executor, shard_tokens: int, progress: Progress
) -> Iterator[fit_regression.RegressionSums]:
    facts = job.model.facts
    # A shard's sums are width² numbers a layer however short it is, so it must be worth sending.
    shard_tokens = job.options.shard_tokens or shard_tokens * math.ceil(facts.width / 256)
    shards = fit_regression.make_shards(
        job.batches, shard_tokens, facts.n_layers, job.layers_at_once
    )
    total_tokens = sum(shard.tokens for shard in shards)
    done_tokens = 0
    for finished in executor.map(job, fit_tasks.sum_shard, shards, keep=True):
        done_tokens += sum(sums.tokens for sums in finished)
        progress.count(done_tokens, total_tokens, "tokens")
        yield from finished


def _held_out_kl(job: LensFitJob, executor: Executor, lens: LensFile) -> pa.Table:
    n_shards = min(len(job.held_out), max(1, executor.replicas))
    shards = np.array_split(job.held_out, n_shards)
    scored = []
    for finished in executor.map(job, partial(fit_tasks.score_spans, lens), shards):
        scored += finished
    by_span = np.concatenate(scored, dtype=np.float64)  # (span, 2, layer)
    before, after = by_span[:, 0], by_span[:, 1]
    return pa.table(
        {
            "layer": range(after.shape[1]),
            "before": before.mean(0),
            "after": after.mean(0),
            "standard_error": after.std(0, ddof=1) / math.sqrt(len(after)),
        }
    )


def _write_figure(lens_path: Path, kl: pa.Table) -> Path:
    from reslens.tasks.report.figures.canvas import render
    from reslens.tasks.report.figures.layer_figures import kl_by_layer

    name = f"{lens_path.stem}.kl"
    files = render(name, kl_by_layer, kl["before"].to_pylist(), kl["after"].to_pylist())
    write_files(lens_path.parent, files)
    return lens_path.with_name(f"{name}.png")


def running_text(source: DataSource) -> Iterator[str]:
    """A plain file whole, or each row of the text column on a line. Rows are read as needed."""
    dataset = source.dataset
    if isinstance(dataset, str) and dataset in BUILT_IN:
        table = built_in_table(dataset)
        wanted = source.text_column or "prompt"
    else:
        table = open_table(source, prose=not source.text_column)
        wanted = source.text_column or "text"
    names = [name.strip().casefold() for name in table.columns]
    if len(names) == 1 and not source.text_column:
        column = 0
    elif wanted.strip().casefold() in names:
        column = names.index(wanted.strip().casefold())
    else:
        cause = f"has no column {wanted!r}; --text-column may be {listing(table.columns)}"
        raise refusal(table.name, cause)
    for place, row in table.rows:
        text = row[column]
        if not isinstance(text, str | None):
            raise refusal(table.name, f"{table.columns[column]!r} is not text", place, table.unit)
        if text:
            yield text if text.endswith("\n") else text + "\n"
