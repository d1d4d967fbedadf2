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
from reslens.core.files import claim, claim_files, write_files
from reslens.core.options import (
    DEFAULT_MODEL,
    DTYPES,
    FIT_OPTIONS,
    Options,
    parse_options,
    taking,
)
from reslens.core.progress import Progress, showing_progress
from reslens.tasks.data.prose import running_text
from reslens.tasks.data.source import DataSource
from reslens.tasks.lens import fitted_plan as plan
from reslens.tasks.lens.fitted_file import is_lens_file, save_lens
from reslens.tasks.models.facts import model_facts, sharding_tokenizer
from reslens.tasks.models.model_files import locate_model
from reslens.workflows.cluster.executor import OnRay
from reslens.workflows.job import Model, Workload
from reslens.workflows.run import Executor

PathLike = str | os.PathLike[str]
_log = logging.getLogger(__name__)
_LEAST_ROOM = 2**30  # for the sums, unless --work-memory says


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
class Fit(Workload):
    out: Path
    batches: list[plan.Batch]
    held_out: plan.Batch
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
        fit = with_room(executor.with_dtype(check_fit(model, dataset, out, options)))
        if problem := executor.placement(fit).problem:
            raise ReslensError(f"{model}: {problem}")
        return run_fit(fit, executor, executor.shard_tokens(fit), progress)


def check_fit(model: PathLike, dataset: Any, out: PathLike | None, options: Options) -> Fit:
    """All that can be refused before any weights load."""
    if dataset is None:
        raise InputError("--dataset is missing: give a text file, or a data set with a text column")
    files = locate_model(model, options.revision, options.trust_remote_code)
    path = Path(
        f"{Path(files.location).name}.lens.safetensors" if out is None else out
    ).expanduser()
    if files.is_folder and path.resolve().parent == Path(files.location):
        raise InputError(f"{path} would change the model's folder, and so its revision; give --out")
    claim(path, is_lens_file, "a lens")
    claim_files(path.parent, [f"{path.stem}.kl.{ending}" for ending in ("png", "pdf")])

    facts = model_facts(files)
    least = plan.least_tokens(facts.width)
    wanted = options.tokens or max(50_000, 4 * least)
    needs = f"a model of width {facts.width:,} needs at least"
    if wanted < least:
        raise InputError(f"--tokens {wanted} is too few: {needs} {least:,}")
    tokenizer = sharding_tokenizer(files, facts, chat=False)
    texts = running_text(DataSource.within(options, dataset=dataset, needs_answers=False))
    held = plan.held_out_tokens(wanted)
    ids = plan.first_tokens(texts, tokenizer, facts.vocabulary, wanted + plan.FOLLOWING_TOKENS)
    if len(ids) < (needed := least + plan.held_out_tokens(least)):
        cause = f"{needs} {needed:,}: {least:,} to fit, and the rest to hold out"
        raise InputError(f"too little text: it has {len(ids):,} tokens, and {cause}")
    if len(ids) < wanted + held:
        held = plan.held_out_tokens(len(ids) * 8 // 9)
        _log.warning(
            "the text is enough to fit %s tokens, not %s", f"{len(ids) - held:,}", f"{wanted:,}"
        )
    fitted = min(wanted, len(ids) - held)
    batches, spans = plan.cut_spans(ids, fitted, facts.bos_token_id, facts.context_length)
    loaded = Model(files, facts, tokenizer)
    return Fit(loaded, options, fitted, 1, path, batches, spans, held, facts.n_layers)


def with_room(fit: Fit) -> Fit:
    """As many layers at once as their sums have room for. Each such group reads the text anew."""
    facts, dtype = fit.model.facts, str(fit.options.dtype)
    room = fit.options.work_bytes or max(_LEAST_ROOM, facts.weight_bytes(dtype) // 6)
    each = plan.layer_bytes(facts.width)
    passes = math.ceil(facts.n_layers / max(1, room // each))
    at_once = math.ceil(facts.n_layers / passes)
    if passes > 1:
        _log.warning(
            "the text is read %d times, as the sums of all layers take %d MB; "
            "--work-memory sets their room",
            passes,
            math.ceil(each * facts.n_layers / 2**20),
        )
    lens = facts.n_layers * facts.width**2 * DTYPES[dtype]  # later takes the sums' place
    return replace(fit, layers_at_once=at_once, extra_bytes=max(at_once * each, lens))


def run_fit(fit: Fit, executor: Executor, shard_tokens: int, progress: Progress) -> FittedLens:
    facts = fit.model.facts
    # A piece's sums are width² numbers a layer however short it is, so it must be worth sending.
    piece = fit.options.shard_tokens or shard_tokens * math.ceil(facts.width / 256)
    stretches = plan.divide(fit.batches, piece, facts.n_layers, fit.layers_at_once)

    def summed() -> Iterator[plan.Sums]:
        done, total = 0, sum(batch.size for stretch in stretches for batch in stretch.batches)
        for finished in executor.map(fit, plan.sum_stretch, stretches, keep=True):
            done += sum(sums.tokens for sums in finished)
            if executor.replicas or finished:
                progress.count(done, total, executor.replicas, "tokens")
            yield from finished

    lens = plan.solve(fit.out.name, summed(), sum(batch.size for batch in fit.batches))
    tokens = int(fit.tokens)
    save_lens(fit.out, lens, fit.model.files, {"tokens": tokens, "dtype": fit.options.dtype})

    progress.stage("testing the lens on the held-out text")
    parts = np.array_split(fit.held_out, min(len(fit.held_out), max(1, executor.replicas)))
    scored = executor.map(fit, partial(plan.score_spans, lens), parts)
    by_span = np.concatenate([part for finished in scored for part in finished], dtype=np.float64)
    before, after = by_span.mean(0)
    error = by_span[:, 1].std(0, ddof=1) / math.sqrt(len(by_span))
    kl = pa.table(
        {"layer": range(len(after)), "before": before, "after": after, "standard_error": error}
    )

    from reslens.tasks.report.figures.canvas import render
    from reslens.tasks.report.figures.fit_figure import kl_by_layer

    write_files(fit.out.parent, render(f"{fit.out.stem}.kl", kl_by_layer, before, after))
    figure = fit.out.with_name(f"{fit.out.stem}.kl.png")
    return FittedLens(fit.out, figure, fit.model.files.name, tokens, fit.held_out_tokens, kl)
