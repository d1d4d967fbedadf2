"""`reslens generate`"""

from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from reslens.cli import signature as o
from reslens.cli.launch import library_options, run_on_ray
from reslens.core.errors import InputError
from reslens.core.imports import importing_quickly
from reslens.core.options import DEFAULT_MODEL, dtype_name, generation_settings, work_memory_bytes
from reslens.core.terminal import note, say_json

if TYPE_CHECKING:
    from reslens.core.options import Settings

_SETTINGS = ("max_new_tokens", "temperature", "top_p", "seed", "text", "template", "chat", "bos")
_FOR_DATASETS = (
    *("limit", "prompt_column", "dataset_config", "split", "sheet", "encoding", "workers"),
    *("address", "gpus_per_replica", "gpu_memory", "shard_tokens", "dry_run"),
)


def generate(
    context: typer.Context,
    prompt: Annotated[str | None, Argument(help="Or give --dataset.", show_default=False)] = None,
    model: Annotated[str, Option(metavar="ID|FOLDER")] = DEFAULT_MODEL,
    db: o.Db = None,
    max_new_tokens: Annotated[int, Option(metavar="N")] = 64,
    temperature: Annotated[
        float | None, Option(metavar="T", help="Sample. Default: greedy, or 1 with the next two.")
    ] = None,
    top_p: Annotated[
        float | None, Option(metavar="P", help="Sample from the likeliest tokens that sum to P.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Sample, the same each time.")] = None,
    text: Annotated[
        str | None, Option("--text", metavar="TEXT", help="Score this continuation instead.")
    ] = None,
    detector: o.Detector = None,
    revision: o.Revision = None,
    dtype: o.Dtype = None,
    trust_remote_code: o.TrustRemoteCode = False,
    template: o.Template = None,
    chat: o.Chat = False,
    no_bos: o.NoBos = False,
    device: o.Device = None,
    work_memory: o.WorkMemory = None,
    dataset: Annotated[
        str | None, Option(metavar="NAME|FILE", help="Generate for many prompts, on Ray.")
    ] = None,
    limit: o.Limit = None,
    prompt_column: o.PromptColumn = None,
    dataset_config: o.DatasetConfig = None,
    split: o.Split = None,
    sheet: o.Sheet = None,
    encoding: o.Encoding = None,
    workers: o.Workers = None,
    address: o.Address = None,
    gpus_per_replica: o.GpusPerReplica = None,
    gpu_memory: o.GpuMemory = None,
    shard_tokens: o.ShardTokens = None,
    wait: o.Wait = 900,
    dry_run: o.DryRun = False,
    verbose: o.Verbose = False,
    json: o.Json = False,
) -> None:
    """Continue a prompt, with each token's uncertainty."""
    if (prompt is None) == (dataset is None):
        raise InputError("give either a prompt or --dataset")
    options = library_options(context)
    del options["prompt"]
    chosen = {name: options.pop(name) for name in _SETTINGS}
    if dataset is not None:
        # A seed of its own, or the same command could not resume.
        samples = temperature or (temperature is None and top_p is not None)
        chosen["seed"] = 0 if samples and seed is None else seed
        run_on_ray([model], [dataset], generation_settings(**chosen), options)
        return
    if unused := [name for name in _FOR_DATASETS if options[name] not in (None, False)]:
        raise InputError(
            f"--{unused[0].replace('_', '-')} goes with --dataset, not with one prompt"
        )
    _generate_here(model, str(prompt), generation_settings(**chosen), options)


def _generate_here(name: str, prompt: str, settings: "Settings", options: dict[str, Any]) -> None:
    from reslens.storage.database import Database
    from reslens.tasks.detector.detector import as_detector
    from reslens.tasks.models.model_files import locate_model

    if not prompt.strip():
        raise InputError("the prompt is empty")
    dtype, memory = dtype_name(options["dtype"]), work_memory_bytes(options["work_memory"])
    files = locate_model(name, options["revision"], options["trust_remote_code"])
    detector, database = as_detector(options["detector"]), Database(options["db"])
    database.prepare()
    note(f"loading {name}")
    with importing_quickly():
        from reslens.cli.stream import TokenStream
        from reslens.cli.summary import as_json, labelled, place_lines
        from reslens.lens import Generation
        from reslens.workflows.generate import generate_one
        from reslens.workflows.local import InProcessModel

    model = InProcessModel.load(files, dtype, options["device"], memory)
    stream = None if options["json"] else TokenStream(prompt, settings, model.replica.end_tokens)
    result, run = generate_one(
        model, prompt, settings, database, detector, stream.show if stream else None
    )
    if stream:
        stream.finish(run)
        seed = {} if settings.seed is None else {"seed": str(settings.seed)}
        note(labelled({"run": result.run_id} | seed | place_lines(result)))
        return
    made = Generation(run)
    found = {
        "prompt": prompt,
        "text": made.text,
        "seed": made.seed,
        "tokens": made.tokens.to_pylist(),
    }
    say_json(as_json(result) | found)
