"""`reslens check`."""

from typing import Annotated

import typer

from reslens.cli.signature import Json, with_options
from reslens.core.errors import InputError
from reslens.core.options import ModelOptions, Options
from reslens.core.terminal import note, say, say_json

ModelToCheck = Annotated[
    str | None, typer.Option(metavar="M", help="Check this model. Default: random ones.")
]


@with_options(ModelOptions, "device", "weight_memory")
def check(options: Options, model: ModelToCheck = None, json: Json = False) -> None:
    """Check that this machine's device gives right numbers, and measure its speed."""
    from reslens.tasks.models.model_files import locate_model

    if model is None and options.changed("revision", "trust_remote_code", "weight_memory"):
        raise InputError("--weight-memory, --revision and --trust-remote-code need --model")
    files = None
    if model is not None:
        files = locate_model(model, options.revision, options.trust_remote_code)

    from reslens.workflows.check import check_machine

    result = check_machine(files, options, note if json else say)
    if json:
        say_json(result.as_json())
    raise typer.Exit(0 if result.right else 1)
