"""`reslens grade`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from reslens.cli.signature import Db, Json, with_options
from reslens.core.escaping import visible
from reslens.core.options import Grading, Options, names_of
from reslens.core.progress import showing_progress
from reslens.core.terminal import say


@with_options(*names_of(Grading), "label_means", "server", "server_concurrency")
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
    from reslens.cli.summary import labelled, show_results
    from reslens.storage.database import Database
    from reslens.workflows.regrade import regrade

    with showing_progress(wanted=bool(options.judge_model)) as progress:
        result = regrade(Database(db), run, options, labels, progress)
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
