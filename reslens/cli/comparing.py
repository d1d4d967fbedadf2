"""The commands that set signals or runs side by side."""

import sys
import textwrap
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from reslens.cli.signature import By, Db, Json, Run
from reslens.core.errors import InputError
from reslens.core.escaping import visible
from reslens.core.terminal import say, say_json, say_table, short_path

Against = Annotated[
    str | None,
    Option(metavar="SIGNAL", help="Also give each signal's paired difference from this one."),
]


def evaluate(
    run: Run,
    scores: Annotated[
        Path | None,
        Option(metavar="FILE", help="example_id and a column for each score; higher is less sure."),
    ] = None,
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="The encoding of --scores, if it is not found.")
    ] = None,
    remove: Annotated[
        list[str] | None, Option(metavar="NAME", help="Remove a score of yours; may be repeated.")
    ] = None,
    against: Against = None,
    by: By = None,
    db: Db = None,
    json: Json = False,
) -> None:
    """Judge your own scores as reslens judges its signals, and store them with the run."""
    from reslens.storage.database import Database
    from reslens.workflows.stored.evaluate import EvaluationRequest, evaluate_run

    request = EvaluationRequest(scores, encoding, remove or (), against, by or ())
    results = evaluate_run(Database(db), run, request)
    if json:
        say_json(results)
        return
    for name in dict.fromkeys(request.remove):
        say(f"Removed {visible(name)}.")
    if scores or against or by:
        lacks: set[str] = set()
        for name, result in results.items():
            if result.get("outcome") == "too_few":  # which is said once
                lack, _, result["verdict"] = result["verdict"].partition(". ")
                lacks.add(lack.removesuffix("."))
            say("\n".join(_result_lines(name, result)))
        for lack in lacks:
            say(textwrap.fill(f"{lack}.", 98))


def _result_lines(name: str, result: dict[str, Any]) -> Iterator[str]:
    from reslens.tasks.report.wording import number

    yield f"{visible(name)}: AUC {_estimate(result, 'auc')}, PRR {number(result['prr'])}"
    if result.get("verdict"):
        yield _paragraph(result["verdict"])
    if result.get("against", name) != name:
        yield _paragraph(f"Less {result['against']}'s AUC: {_estimate(result, 'difference', '+')}.")
    if slices := result.get("by"):
        yield _paragraph(slices["verdict"])
        rows = [(f"within {slices['column']}", slices["within"]), *slices["values"].items()]
        width = min(max(len(visible(value)) for value, _ in rows), 40)
        for value, numbers in rows:
            line = f"    {visible(value):<{width}}  AUC {_estimate(numbers, 'auc')}"
            if result.get("against", name) != name:
                line += f", difference {_estimate(numbers, 'difference', '+')}"
            yield f"{line}; {numbers['n_correct']:,} correct, {numbers['n_wrong']:,} wrong"


def _estimate(numbers: dict[str, Any], key: str, sign: str = "") -> str:
    from reslens.tasks.report.wording import with_interval

    return with_interval(numbers[key], numbers[f"{key}_low"], numbers[f"{key}_high"], sign)


def _paragraph(text: str) -> str:
    return textwrap.indent(textwrap.fill(visible(text), 96), "  ")


def table(
    run: Annotated[list[str] | None, Argument(help="Default: all runs with labels.")] = None,
    format: Annotated[str, Option(metavar="markdown|latex|csv")] = "markdown",
    signals: Annotated[
        list[str] | None, Option(metavar="A,B", help="The rows, in this order. Default: all.")
    ] = None,
    metric: Annotated[str, Option(metavar="auc|auprc|aurc|prr|gain")] = "auc",
    against: Against = None,
    by: By = None,
    db: Db = None,
) -> None:
    """Print each signal's AUC in each run, with intervals, as a table for a paper.

    In bold are the best of a column, and those that a paired test cannot tell from it.
    --metric gain gives each signal's verdict: the AUC that it adds to the control.
    """
    from reslens.storage.database import Database
    from reslens.tasks.report.tables.paper_table import TABLE_FORMATS, paper_table
    from reslens.tasks.report.tables.table_columns import GAIN, TABLE_METRICS, TableContents
    from reslens.workflows.stored.table import runs_with_metrics, with_gains

    if format not in TABLE_FORMATS:
        raise InputError(f"--format {format} is not one of {', '.join(TABLE_FORMATS)}")
    database, contents = Database(db), TableContents(signals or (), metric.lower(), against)
    if contents.metric not in TABLE_METRICS:
        raise InputError(f"--metric {metric} is not one of {', '.join(TABLE_METRICS)}")
    shows_gains = contents.metric == GAIN
    if shows_gains and (by or against):
        raise InputError("--metric gain is of whole runs against control; drop --by and --against")
    runs = runs_with_metrics(database, run or [], by or (), shows_gains or against is not None)
    if shows_gains:
        shown = contents.among(runs).signals
        runs = [with_gains(database, one, shown) for one in runs]
    text = paper_table(runs, format, contents)
    sys.stdout.buffer.write(f"{text}\n".encode())  # a file's content: UTF-8 in any locale


def diff(
    first: Annotated[str, Argument(help="The run before the change.")],
    second: Annotated[str, Argument(help="The run after it.")],
    on: Annotated[
        str | None,
        Option(metavar="COLUMN", help="Match examples by this column, and not by their data."),
    ] = None,
    format: Annotated[str, Option(metavar="text|markdown")] = "text",
    db: Db = None,
    json: Json = False,
) -> None:
    """Show which answers changed from one run to another, and at which layer they part."""
    from reslens.storage.database import Database
    from reslens.tasks.report import diff_wording
    from reslens.tasks.report.summary_text import labelled
    from reslens.workflows.stored.diff import diff_runs

    if format not in ("text", "markdown"):
        raise InputError(f"--format {format} is neither text nor markdown")
    result = diff_runs(Database(db), first, second, on)
    if json:
        examples = [vars(example) for example in result.examples]  # too many for `asdict`
        say_json(asdict(replace(result, examples=[])) | {"examples": examples})
    elif format == "markdown":
        say(diff_wording.diff_markdown(result))
    else:
        say(f"{textwrap.fill(result.finding, 98)}\n")
        page = {"report": short_path(result.report)} if result.report else {}
        say(
            labelled(
                {key: visible(text) for key, text in (diff_wording.facts(result) | page).items()}
            )
        )
        for header, rows in diff_wording.tables(result):
            say()
            say_table(header, rows)
        for note in diff_wording.closing_notes(result):
            say(f"\n{textwrap.fill(note, 98, break_on_hyphens=False)}")
