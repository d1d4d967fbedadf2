"""`reslens run`"""

import logging
import os
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from reslens.cli import options as o
from reslens.cli.output import note
from reslens.core.imports import importing_quickly
from reslens.core.options import DEFAULT_MODEL

if TYPE_CHECKING:
    from reslens.core.options import Settings


def run(
    context: typer.Context,
    model: Annotated[
        list[str] | None,
        Option(metavar="ID|FOLDER", help=f"Repeat it for a sweep. Default: {DEFAULT_MODEL}."),
    ] = None,
    dataset: Annotated[
        list[str] | None,
        Option(
            metavar="NAME|FILE",
            help="epie (the default), epie-sentences, epie-formal, idioms, a file, a folder or a "
            "hub data set. Repeat it for a sweep.",
        ),
    ] = None,
    db: o.Db = None,
    revision: o.Revision = None,
    dtype: o.Dtype = None,
    trust_remote_code: o.TrustRemoteCode = False,
    template: o.Template = None,
    chat: o.Chat = False,
    no_bos: o.NoBos = False,
    match: Annotated[
        str,
        Option(
            metavar="exact|text", help="Greedy decoding spells the answer, or a reply holds it."
        ),
    ] = "exact",
    max_new_tokens: Annotated[int, Option(metavar="N", help="With --match text.")] = 32,
    single_token: Annotated[
        bool, Option("--single-token", help="Skip answers of more than one token.")
    ] = False,
    detector: o.Detector = None,
    limit: o.Limit = None,
    prompt_column: o.PromptColumn = None,
    answer_column: Annotated[
        str | None, Option(metavar="C", help="The column with the answers.")
    ] = None,
    group_column: Annotated[
        str | None, Option(metavar="C", help="Rows with the same value are not independent.")
    ] = None,
    text_column: Annotated[
        str | None, Option(metavar="C", help="Texts whose last word is the answer.")
    ] = None,
    dataset_config: o.DatasetConfig = None,
    split: o.Split = None,
    sheet: o.Sheet = None,
    encoding: o.Encoding = None,
    workers: o.Workers = None,
    address: o.Address = None,
    device: o.Device = None,
    gpus_per_replica: o.GpusPerReplica = None,
    gpu_memory: o.GpuMemory = None,
    work_memory: o.WorkMemory = None,
    shard_tokens: o.ShardTokens = None,
    wait: o.Wait = 900,
    dry_run: o.DryRun = False,
    verbose: o.Verbose = False,
    json: o.Json = False,
) -> None:
    """Score data sets with models, and draw the report."""
    run_on_ray(model or [DEFAULT_MODEL], dataset or ["epie"], None, library_options(context))


def library_options(context: typer.Context) -> dict[str, Any]:
    """A command's options as `reslens.run` names them."""
    from reslens.workflows.provenance import unescape_template

    options = {k: v for k, v in context.params.items() if k not in ("model", "dataset")}
    options["bos"] = not options.pop("no_bos")
    options["template"] = options["template"] and unescape_template(options["template"])
    if options["verbose"]:
        logging.getLogger("reslens").setLevel(logging.DEBUG)
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "info")
    else:
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    return options


def run_on_ray(
    models: list[str], datasets: list[str], settings: "Settings | None", options: dict[str, Any]
) -> None:
    with importing_quickly():
        from reslens.cli.progress import showing_progress
        from reslens.cli.summary import show_results
        from reslens.storage.database import Database
        from reslens.workflows.options import request, score_request
        from reslens.workflows.sweep import run_sweep

    database, dry_run, as_json = (
        Database(options.pop("db")),
        options.pop("dry_run"),
        options.pop("json"),
    )
    if settings:
        sweep, resources = request(models, datasets, settings, **options)
    else:
        sweep, resources = score_request(models, datasets, **options)
    try:
        with showing_progress() as progress:
            results = run_sweep(sweep, database, resources, progress, dry_run)
    except KeyboardInterrupt:
        note("interrupted; the same command goes on from here")
        raise typer.Exit(130) from None
    show_results(results, as_json, is_sweep=len(models) * len(datasets) > 1)
    if any(result.error or result.summary.get("scored") == 0 for result in results):
        raise typer.Exit(1)
