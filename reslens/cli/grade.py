"""`reslens grade`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from reslens.cli.signature import Db, Json, with_options
from reslens.core.options import Options


@with_options("match", "extract", "grader", "label_means")
def grade(
    run: Annotated[str, Argument(help="A run's id, or its first characters.")],
    options: Options,
    labels: Annotated[
        Path | None, Option(metavar="FILE", help="Grade by this table of example_id and label.")
    ] = None,
    db: Db = None,
    json: Json = False,
) -> None:
    """Grade a stored run's answers again, into a new run. No model is loaded."""
    from reslens.cli.summary import show_results
    from reslens.storage.database import Database
    from reslens.workflows.regrade import regrade

    show_results([regrade(Database(db), run, options, labels)], json, is_sweep=False)
