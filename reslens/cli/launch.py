"""`reslens run` and `reslens generate`"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from reslens.cli.signature import Db, Detector, DryRun, Json, with_options
from reslens.core.errors import InputError
from reslens.core.options import (
    DEFAULT_MODEL,
    GENERATE_OPTIONS,
    RUN_OPTIONS,
    Cluster,
    Options,
    PromptSource,
    flag,
)
from reslens.core.progress import Progress, showing_progress
from reslens.core.terminal import note

_DEFAULT_MODEL = f"the detector's, or {DEFAULT_MODEL}"


@with_options(*RUN_OPTIONS)
def run(
    options: Options,
    model: Annotated[
        list[str] | None,
        Option(
            metavar="ID[@REVISION]|FOLDER",
            help=f"Repeat it for a sweep over models or checkpoints. Default: {_DEFAULT_MODEL}.",
        ),
    ] = None,
    dataset: Annotated[
        list[str] | None,
        Option(
            metavar="NAME|FILE",
            help="epie (the default), epie-sentences, epie-formal, idioms, a file, a folder or a "
            "hub data set. Repeat it for a sweep.",
        ),
    ] = None,
    config: Annotated[
        Path | None,
        Option(metavar="FILE.toml", help="Take options from this file. The command line wins."),
    ] = None,
    db: Db = None,
    detector: Detector = None,
    dry_run: DryRun = False,
    json: Json = False,
) -> None:
    """Score data sets with models, and draw the report."""
    models, datasets = model or [DEFAULT_MODEL], dataset or ["epie"]
    _sweep("score", models, datasets, options, db, detector, dry_run, json)


@with_options(*GENERATE_OPTIONS)
def generate(
    options: Options,
    prompt: Annotated[str | None, Argument(help="Or give --dataset.", show_default=False)] = None,
    model: Annotated[
        str | None, Option(metavar="ID|FOLDER", help=f"Default: {DEFAULT_MODEL}.")
    ] = None,
    dataset: Annotated[
        str | None, Option(metavar="NAME|FILE", help="Generate for many prompts, on Ray.")
    ] = None,
    db: Db = None,
    detector: Annotated[str | None, Option(hidden=True)] = None,
    dry_run: DryRun = False,
    json: Json = False,
) -> None:
    """Continue a prompt, with each token's uncertainty."""
    from reslens.workflows.job.option_defaults import refuse_flags_in_free_text

    refuse_flags_in_free_text(detector)
    if (prompt is None) == (dataset is None):
        raise InputError("give either a prompt or --dataset")
    model = DEFAULT_MODEL if model is None else model
    if dataset is not None:
        _sweep("generate", [model], [dataset], options, db, None, dry_run, json)
        return
    unused = [flag(name) for name in options.changed(PromptSource, Cluster)]
    if dry_run:
        unused.append("--dry-run")
    if unused:
        raise InputError(f"{unused[0]} goes with --dataset, not with one prompt")

    from reslens.cli.stream import TokenStream, show_generation
    from reslens.workflows.run.generate import generate_and_store

    stream = None if json else TokenStream(str(prompt))
    result, stored = generate_and_store(model, str(prompt), options, db, stream)
    show_generation(result, stored, stream)


@contextmanager
def resumable_progress() -> Iterator[Progress]:
    """Around a stored run, which Ctrl-C ends without a loss."""
    try:
        with showing_progress() as progress:
            yield progress
    except KeyboardInterrupt:
        note("interrupted; the same command goes on from here")
        raise typer.Exit(130) from None


def _sweep(
    kind: str,
    models: list[str],
    datasets: list[str],
    options: Options,
    db: Path | None,
    detector: str | None,
    dry_run: bool,
    json: bool,
) -> None:
    from reslens.cli.summary import show_results
    from reslens.workflows.run.sweep import Sweep, run_sweep

    with resumable_progress() as progress:
        results = run_sweep(Sweep(kind, models, datasets, options, detector), db, progress, dry_run)
    show_results(results, json, is_sweep=len(models) * len(datasets) > 1)
    if any(result.error or result.summary.get("scored") == 0 for result in results):
        raise typer.Exit(1)
