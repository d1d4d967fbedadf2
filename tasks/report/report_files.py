"""Reports, as file names and contents. Nothing here reads the database or writes a file."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import replace

import pyarrow.compute as pc

from reslens.core.files import PAGE
from reslens.storage.records import RunInfo, StoredRun
from reslens.storage.run_settings import RunSettings
from reslens.tasks.analysis.results import Analysis
from reslens.tasks.analysis.slices import Slicing
from reslens.tasks.methods.all_methods import method_of
from reslens.tasks.report.compared_runs import Compared, with_checkpoints
from reslens.tasks.report.figures.canvas import render
from reslens.tasks.report.figures.comparison_figure import comparison
from reslens.tasks.report.figures.exit_figure import early_exit
from reslens.tasks.report.figures.layer_figures import (
    cross_entropy_by_layer,
    final_distribution,
    has_layer_probes,
    probe_by_layer,
)
from reslens.tasks.report.figures.settling_figures import settling_by_run, settling_depths
from reslens.tasks.report.figures.signal_figures import diagnostics, roc_curve, sentence_roc
from reslens.tasks.report.figures.token_figures import heat_map, token_bars
from reslens.tasks.report.pages.comparison_page import comparison_page
from reslens.tasks.report.pages.generation_page import generation_page
from reslens.tasks.report.pages.run_page import run_page
from reslens.tasks.report.shown_examples import read_texts
from reslens.tasks.report.tables.csv_tables import comparison_csv
from reslens.tasks.report.wording import counted, last_part, shareable

MAX_FIGURE_TOKENS = 600  # more would not be legible on one sheet
_TITLE_CHARACTERS = 60  # of a prompt

# The options and settings that name a file or folder, or else something on the hub.
_NAMES_A_PLACE = re.compile(r"(\w+_)?(model|dataset|detector|lens|labels|scores|from|db)(_name)?")
# Those whose value is `module:function` or `file.py:function`.
_PLUG_IN_OPTIONS = ("signal", "grader")
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|[^\s'"])+""")  # with its quotes
_FOLDER_HASH_LENGTH = 64  # the revision of a model's folder; a hub's commit is shorter


def run_report(
    run: StoredRun, analysis: Analysis, slicings: Sequence[Slicing] = ()
) -> dict[str, bytes]:
    """The page and its figures."""
    run = replace(run, info=for_sharing(run.info))
    figures = {
        **render("final_distribution", final_distribution, analysis),
        **render("roc", roc_curve, analysis),
        **render("diagnostics", diagnostics, analysis),
    }
    if analysis.inner_layers:
        figures |= render("cross_entropy_by_layer", cross_entropy_by_layer, analysis)
    if settling := analysis.summary.settling:
        figures |= render("settling", settling_depths, analysis, settling)
    if analysis.exits:
        figures |= render("early_exit", early_exit, analysis.exits)
    if analysis.sentences and analysis.sentences.roc:
        figures |= render("sentence_roc", sentence_roc, analysis.sentences, analysis.n_layers)
    if has_layer_probes(analysis):
        place = run.info.settings.probe_at
        figures |= render("probe_by_layer", probe_by_layer, analysis, place)
    return {PAGE: run_page(run, analysis, figures, slicings), **figures}


def generation_report(run: StoredRun) -> dict[str, bytes]:
    """The page and, unless no token was generated, two figures of the first text."""
    run = replace(run, info=for_sharing(run.info))
    figures = _generation_figures(run) if len(run.rows.tokens) else {}
    return {PAGE: generation_page(run, figures), **figures}


def comparison_report(runs: Sequence[Compared]) -> dict[str, bytes]:
    """A table, figures and a page of several runs."""
    runs = [replace(run, info=for_sharing(run.info)) for run in with_checkpoints(runs)]
    figures = render("comparison", comparison, runs)
    if any(run.summary.settling for run in runs):
        figures |= render("settling", settling_by_run, runs)
    return {PAGE: comparison_page(runs, figures), "comparison.csv": comparison_csv(runs), **figures}


def _generation_figures(run: StoredRun) -> dict[str, bytes]:
    first_example = pc.min(run.rows.tokens["example_id"]).as_py()
    (text,) = read_texts(run, [first_example], MAX_FIGURE_TOKENS)
    prompt = text.prompt
    if len(prompt) > _TITLE_CHARACTERS:
        prompt = "…" + prompt[-_TITLE_CHARACTERS:]
    title = f"After “{prompt}”".replace("\n", "↵")
    length = counted(text.n_tokens, "token")
    if text.n_shown < text.n_tokens:
        length = f"The first {text.n_shown:,} of {length}"
    subtitle = f"{length}, {last_part(run.info.model)}. {method_of(run.info).description}"
    return {
        **render("token_cross_entropy", token_bars, text.pieces, title, subtitle),
        **render("token_layers", heat_map, text.pieces, title, subtitle),
    }


def for_sharing(info: RunInfo) -> RunInfo:
    model_is_folder = len(info.model_revision) == _FOLDER_HASH_LENGTH
    settings = dict(info.settings)
    for name, value in info.settings.items():
        if isinstance(value, str):
            settings[name] = _without_folders(name, value, model_is_folder)
    return replace(
        info,
        model=_without_folders("model", info.model, model_is_folder),
        dataset=_without_folders("dataset", info.dataset, model_is_folder),
        settings=RunSettings.of(settings),
        command=_shared_command(info.command, model_is_folder),
    )


def _without_folders(option: str, value: str, model_is_folder: bool) -> str:
    if option.removesuffix("_name") in _PLUG_IN_OPTIONS:
        return last_part(value)
    if not _NAMES_A_PLACE.fullmatch(option):
        return value
    if option.startswith(("detector", "lens")) or (option == "model" and model_is_folder):
        return last_part(value)
    return shareable(value)


def _shared_command(command: str, model_is_folder: bool) -> str:
    """Words that name no place keep their quoting."""
    words = _SHELL_WORD.findall(command)
    shared = list(words)
    for index, word in enumerate(words[:-1]):
        if word == "--":  # a prompt follows
            break
        if word.startswith("--"):
            option = word.removeprefix("--").replace("-", "_")
            (value,) = shlex.split(words[index + 1])
            shortened = _without_folders(option, value, model_is_folder)
            if shortened != value:
                shared[index + 1] = shlex.quote(shortened)
    return command if shared == words else " ".join(shared)
