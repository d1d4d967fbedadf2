"""The commands that work on stored runs."""

import sys
import textwrap
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from reslens.cli import signature as o
from reslens.cli.signature import Db, Json, with_options
from reslens.core.errors import InputError
from reslens.core.escaping import visible
from reslens.core.options import Grading, Options, names_of
from reslens.core.progress import showing_progress
from reslens.core.terminal import say, say_json, say_table, short_path


def runs(db: o.Db = None, json: o.Json = False) -> None:
    """List the runs in the database, with the settings in which they differ."""
    from reslens.storage.database import Database
    from reslens.storage.run_summary import RunSummary
    from reslens.storage.runs import distinctions, list_runs, settings_in_words
    from reslens.tasks.report.summary_text import headline_signal

    with Database(db).reading() as connection:
        entries = list_runs(connection)
    if json:
        say_json(entries)
        return

    def row(entry: dict[str, Any], settings: dict[str, Any]) -> list[Any]:
        summary = RunSummary.from_json(entry["summary"])
        _, ranked = summary.headline
        figures = summary.accuracy, ranked.auc
        return [
            *(entry[name] or "" for name in ("run_id", "name", "model", "dataset", "status")),
            f"{entry['done']:,}/{entry['examples']:,}",
            *("" if figure is None else f"{figure:.4f}" for figure in figures),
            "" if ranked.auc is None else headline_signal(summary),
            f"{entry['started_at']:%Y-%m-%d %H:%M}",
            settings_in_words(settings),
        ]

    names = ["run", "name", "model", "dataset", "status", "examples", "accuracy", "AUC", "by"]
    rows = list(map(row, entries, distinctions(entries)))
    say_table([*names, "started (UTC)", "settings that differ"], rows)


def report(
    run: Annotated[list[str] | None, Argument(help="Default: the latest run.")] = None,
    by: o.By = None,
    db: o.Db = None,
    json: o.Json = False,
) -> None:
    """Redraw a run's report from the database alone. Several runs give a comparison."""
    from reslens.storage.database import Database
    from reslens.workflows.stored.reports import redraw

    page = redraw(Database(db), run or [], by or ())
    say_json({"report": page}) if json else say(short_path(page))


def calibrate(
    run: Annotated[list[str], Argument(help="One run, or several of one model.")],
    out: Annotated[Path, Option(metavar="FILE", help="Where to save the detector, as JSON.")],
    max_error: Annotated[
        float | None,
        Option(metavar="P", help="Pick a threshold that keeps unflagged errors under P."),
    ] = None,
    recall: Annotated[
        float | None,
        Option(
            metavar="SHARE", help="Pick a threshold that flags this share of the wrong answers."
        ),
    ] = None,
    threshold: Annotated[
        float | None, Option(metavar="P", help="Flag what is over P, with no promise.")
    ] = None,
    with_samples: Annotated[
        bool, Option("--with-samples", help="Let it depend on --samples, if they help.")
    ] = False,
    with_p_true: Annotated[
        bool, Option("--with-p-true", help="Let it depend on --p-true, if that helps.")
    ] = False,
    db: o.Db = None,
    json: o.Json = False,
) -> None:
    """Fit a probability of error to runs, for --detector."""
    from reslens.storage.database import Database
    from reslens.workflows.stored.calibrate import calibrate_run

    summary = calibrate_run(
        Database(db),
        run,
        out,
        max_error,
        recall=recall,
        threshold=threshold,
        with_samples=with_samples,
        with_p_true=with_p_true,
    ).summary()
    if json:
        say_json(summary | {"out": out})
        return
    say(textwrap.fill(summary["message"], 98, break_on_hyphens=False))
    if summary["left_out"]:
        _show_left_out(summary["left_out"])
    say(f"Saved to {out}.")


def _show_left_out(runs: list[dict[str, Any]]) -> None:
    columns = {"auc": "AUC when left out"}
    if any(run["sentence_auc"] for run in runs):
        columns["sentence_auc"] = "by sentence"
    rows = []
    for run in runs:
        aucs = ["none" if run[key] is None else f"{run[key]:.3f}" for key in columns]
        rows.append([run["run_id"], Path(run["dataset"]).name, *aucs])
    say_table(["run", "dataset", *columns.values()], rows)


def export(
    run: Annotated[list[str] | None, Argument(help="Default: all runs.")] = None,
    out: Annotated[
        Path | None, Option(metavar="FOLDER", help="Default: export/ beside the database.")
    ] = None,
    format: Annotated[str, Option(metavar="parquet|csv")] = "parquet",
    db: o.Db = None,
    json: o.Json = False,
) -> None:
    """Write each view to a file."""
    from reslens.storage.database import Database
    from reslens.storage.export_merge_delete import export_runs

    if format not in ("parquet", "csv"):
        raise InputError(f"--format {format} is neither parquet nor csv")
    database = Database(db)
    counts = export_runs(database, run or [], out, format)
    if json:
        say_json(counts)
    else:
        say_table(["file", "rows"], [[short_path(Path(f)), rows] for f, rows in counts.items()])


def merge(
    other: Annotated[Path, Argument(help="The database to copy from. It is only read.")],
    db: o.Db = None,
    json: o.Json = False,
) -> None:
    """Copy in the runs of another database. It is safe to repeat."""
    from reslens.storage.database import Database
    from reslens.storage.export_merge_delete import merge_runs

    added = merge_runs(Database(db), Database(other))
    say_json(added) if json else say_table(["run", "examples added"], list(added.items()))


def delete(
    run: o.Run,
    yes: Annotated[bool, Option("--yes", "-y", help="Do not ask.")] = False,
    db: o.Db = None,
    json: o.Json = False,
) -> None:
    """Delete a run's rows and its report, after confirmation."""
    from reslens.storage.database import Database
    from reslens.storage.export_merge_delete import delete_run
    from reslens.storage.runs import find_runs, list_runs

    database = Database(db)
    with database.reading() as connection:
        (run_id,) = find_runs(connection, [run])
        entry = next(entry for entry in list_runs(connection) if entry["run_id"] == run_id)
    if not yes:
        what = visible(f"{entry['model']} on {entry['dataset']}, {entry['done']:,} examples")
        print(f"Delete run {run_id} ({what})? [y/N] ", end="", file=sys.stderr, flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            typer.echo("\nNothing was deleted. --yes deletes without asking.", err=True)
            raise typer.Exit(1)
    delete_run(database, run_id)
    say_json({"deleted": run_id}) if json else say(f"Deleted run {run_id}.")


@with_options(*names_of(Grading), "label_means", "server", "server_concurrency", "name")
def grade(
    run: o.Run,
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
    from reslens.tasks.report.summary_text import labelled
    from reslens.workflows.stored.regrade import regrade

    with showing_progress(wanted=bool(options.judge_model)) as progress:
        result = regrade(Database(db), run, options, labels, progress).named(options.name)
    show_results([result], json, is_sweep=False)
    if result.summary["agreement"] and not json:
        say(visible(labelled(_agreement_lines(result.summary["agreement"]))))


def _agreement_lines(agreement: dict[str, Any]) -> dict[str, str]:
    kappa = "none, since every grade is the same"
    if agreement["kappa"] is not None:
        kappa = f"{agreement['kappa']:.3f} (Cohen's)"
    lines = {
        "agrees": f"with run {agreement['with_run']} on {agreement['agreed']:,} of "
        f"{agreement['compared']:,} answers ({agreement['share']:.1%})",
        "kappa": kappa,
    }
    if agreement["agreed"] < agreement["compared"]:
        lines["changed"] = (
            f"{agreement['newly_correct']:,} to correct, {agreement['newly_wrong']:,} to wrong; "
            "`reslens sql` lists them with"
        )
        lines[""] = f'"{agreement["disagreements_sql"]}"'
    return lines
