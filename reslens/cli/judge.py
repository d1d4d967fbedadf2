"""The commands that set signals side by side."""

import sys
import textwrap
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from reslens.cli.signature import Db, Json
from reslens.core.errors import InputError
from reslens.core.escaping import visible
from reslens.core.terminal import say, say_json


def evaluate(
    run: Annotated[str, Argument(help="A run's id, or its first characters.")],
    scores: Annotated[
        Path,
        Option(metavar="FILE", help="example_id and a column for each score; higher is less sure."),
    ],
    db: Db = None,
    json: Json = False,
) -> None:
    """Judge your own scores as reslens judges its signals, and store them with the run."""
    from reslens.storage.database import Database
    from reslens.tasks.report.wording import interval, number
    from reslens.workflows.evaluate import evaluate_run

    evaluated = evaluate_run(Database(db), run, scores)
    if json:
        say_json(evaluated)
        return
    for name, result in evaluated.items():
        auc = number(result["auc"])
        ends = interval(result["auc_low"], result["auc_high"])
        say(f"{visible(name)}: AUC {auc} (95% interval {ends}), PRR {number(result['prr'])}")
        say(textwrap.indent(textwrap.fill(result["verdict"], 96), "  "))


def table(
    run: Annotated[list[str] | None, Argument(help="Default: all runs with labels.")] = None,
    format: Annotated[str, Option(metavar="markdown|latex|csv")] = "markdown",
    db: Db = None,
) -> None:
    """Print each signal's AUC in each run, with intervals, as a table for a paper."""
    from reslens.storage.database import Database
    from reslens.tasks.report.paper_table import TABLE_FORMATS, paper_table
    from reslens.workflows.evaluate import runs_with_metrics

    if format not in TABLE_FORMATS:
        raise InputError(f"--format {format} is not one of {', '.join(TABLE_FORMATS)}")
    text = paper_table(runs_with_metrics(Database(db), run or []), format)
    sys.stdout.buffer.write(f"{text}\n".encode())  # a file's content: UTF-8 in any locale
