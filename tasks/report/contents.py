"""Reports, as file names and contents. Nothing here reads the database or writes a file."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import pyarrow.compute as pc

from reslens.core.files import PAGE
from reslens.storage.records import StoredRun
from reslens.tasks.analysis.results import Analysis
from reslens.tasks.methods.registry import method_of
from reslens.tasks.report.compared import Compared
from reslens.tasks.report.figures import run_figures
from reslens.tasks.report.figures.canvas import render
from reslens.tasks.report.figures.comparison import comparison
from reslens.tasks.report.figures.token_figures import heat_map, token_bars
from reslens.tasks.report.pages.comparison_page import comparison_csv, comparison_page
from reslens.tasks.report.pages.generation_page import generation_page, read_texts
from reslens.tasks.report.pages.run_page import run_page
from reslens.tasks.report.wording import counted, for_sharing, short_names

MAX_FIGURE_TOKENS = 600  # more would not be legible on one sheet
_RUN_FIGURES = {  # slowest first
    "cross_entropy_by_layer": run_figures.cross_entropy_by_layer,
    "diagnostics": run_figures.diagnostics,
    "roc": run_figures.roc_curve,
    "final_distribution": run_figures.final_distribution,
}


def run_report(
    run: StoredRun,
    analysis: Analysis,
    spread: Callable[..., Iterable[dict[str, bytes]]] = map,
) -> dict[str, bytes]:
    """The four figures and the page. `spread` is a `map`, which may draw in other processes."""
    run = replace(run, info=for_sharing(run.info))
    parts = spread(render, _RUN_FIGURES, _RUN_FIGURES.values(), [analysis] * len(_RUN_FIGURES))
    figures = {name: content for part in parts for name, content in part.items()}
    return {PAGE: run_page(run, analysis, figures), **figures}


def generation_report(run: StoredRun) -> dict[str, bytes]:
    """The page and, unless no token was generated, two figures of the first text."""
    run = replace(run, info=for_sharing(run.info))
    figures = _generation_figures(run) if len(run.rows.tokens) else {}
    return {PAGE: generation_page(run, figures), **figures}


def comparison_report(runs: Sequence[Compared]) -> dict[str, bytes]:
    """A table, a figure and a page of several runs."""
    runs = [replace(run, info=for_sharing(run.info)) for run in runs]
    figures = render("comparison", comparison, runs)
    return {PAGE: comparison_page(runs, figures), "comparison.csv": comparison_csv(runs), **figures}


def _generation_figures(run: StoredRun) -> dict[str, bytes]:
    first = pc.min(run.rows.tokens["example_id"]).as_py()
    (text,) = read_texts(run, [first], MAX_FIGURE_TOKENS)
    prompt = text.prompt if len(text.prompt) <= 60 else "…" + text.prompt[-60:]
    title = f"After “{prompt}”".replace("\n", "↵")
    (model,) = short_names([run.info.model])
    length = counted(text.n_tokens, "token")
    if text.n_shown < text.n_tokens:
        length = f"The first {text.n_shown:,} of {length}"
    subtitle = f"{length}, {model}. {method_of(run.info).description}"
    return {
        **render("token_cross_entropy", token_bars, text.pieces, title, subtitle),
        **render("token_layers", heat_map, text.pieces, title, subtitle),
    }
