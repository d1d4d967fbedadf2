"""`reslens fit-lens` and `reslens inspect`"""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from reslens.cli.signature import Json, with_options
from reslens.core.errors import InputError
from reslens.core.options import (
    DEFAULT_MODEL,
    FIT_OPTIONS,
    Device,
    LensOption,
    ModelOptions,
    Options,
    Prompting,
)
from reslens.core.terminal import note, say, say_json, say_table

ModelName = Annotated[str, Option(metavar="ID|FOLDER")]


@with_options(*FIT_OPTIONS)
def fit_lens(
    options: Options,
    dataset: Annotated[
        str, Option(metavar="NAME|FILE", help="Plain text, or a data set with a text column.")
    ],
    model: ModelName = DEFAULT_MODEL,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Default: the model's name + .lens.safetensors.")
    ] = None,
    json: Json = False,
) -> None:
    """Fit a lens that can read the early layers, for --lens."""
    from reslens.workflows.run.fit_lens import fit_on_ray

    fitted = fit_on_ray(model, dataset, out, options)
    if json:
        say_json(vars(fitted) | {"kl": fitted.kl.to_pylist()})
        return
    say(f"Fitted to {fitted.tokens:,} tokens, with {fitted.held_out_tokens:,} more held out.")
    say("KL to the final layer on those, in nats; expect more on other kinds of text.\n")
    rows = []
    for row in fitted.kl.to_pylist():
        nats = [f"{row[column]:10.3f}" for column in ("before", "after", "standard_error")]
        rows.append([row["layer"], *nats])
    say_table(["layer", "logit lens", "fitted lens", "standard error"], rows)
    say(f"\nlens    {fitted.path}\nfigure  {fitted.figure}")


@with_options(LensOption, ModelOptions, Prompting, Device)
def inspect(
    options: Options,
    text: Annotated[str, Argument(show_default=False)],
    model: ModelName = DEFAULT_MODEL,
    track: Annotated[
        list[str] | None, Option(metavar="WORD", help="Follow this word; may be repeated.")
    ] = None,
    parts: Annotated[
        bool,
        Option("--parts", help="Show what each attention and MLP adds to a tracked word's logit."),
    ] = False,
    shade: Annotated[
        str, Option(metavar="probability|entropy|cross-entropy", help="What colours a cell.")
    ] = "probability",
    positions: Annotated[
        str | None, Option(metavar="FROM:TO", help="The positions to print. Default: the last 24.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE.html|FOLDER", help="Also save it all as a page.")
    ] = None,
    json: Json = False,
) -> None:
    """Show each layer's prediction after each token of a text."""
    rows = _parse_positions(positions) if positions else None

    from reslens.inspection import check_parts, claim_output, encode_text, inspect_text
    from reslens.tasks.models.facts import model_facts
    from reslens.tasks.models.loading import load_tokenizer
    from reslens.tasks.models.model_files import locate_model
    from reslens.tasks.report.grid_cells import rows_of, shading_of
    from reslens.workflows.job.in_process import InProcess
    from reslens.workflows.job.job import Model

    shading_of(shade)
    if parts:
        check_parts(track or ())
    if out:
        claim_output(out, parts)
    files = locate_model(model, options.revision, options.trust_remote_code)
    without_weights = Model(files, model_facts(files), load_tokenizer(files))
    tokens, _ = encode_text(without_weights, text, track or (), options)
    rows_of(len(tokens), rows)  # refuses positions that the text lacks

    note(f"loading {model}")
    view = inspect_text(InProcess.load(files, options), text, track, options, parts)
    page = view.save(out, shade) if out else None
    if json:
        tables = {"layers": view.layers.to_pylist(), "tracked": view.tracked.to_pylist()}
        if parts:
            tables["parts"] = view.parts.to_pylist()
        say_json({"model": model, "tokens": view.tokens, **tables, "report": page})
        return
    view.print(shade, rows)
    if page:
        note(f"\npage  {page}")


def _parse_positions(positions: str) -> slice:
    ends = re.fullmatch(r"(-?[0-9]{1,9})?:(-?[0-9]{1,9})?", positions)
    if not ends:
        raise InputError(f"--positions {positions}: give FROM:TO, such as 100:120")
    start, stop = ends.groups()
    return slice(int(start) if start else None, int(stop) if stop else None)
