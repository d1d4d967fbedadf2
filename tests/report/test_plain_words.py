"""No page, figure or summary shows a name from the code, but as a key beside its plain words."""

import re
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.text import Text
from playwright.sync_api import expect

import reslens
from reslens.storage.run_summary import RunSummary
from reslens.tasks.analysis.analyse import analyse
from reslens.tasks.analysis.results import MEANINGS
from reslens.tasks.analysis.slices import slicings_of
from reslens.tasks.report.compared_runs import Compared
from reslens.tasks.report.figures.signal_figures import diagnostics, roc_curve, sentence_roc
from reslens.tasks.report.pages.comparison_page import comparison_page
from reslens.tasks.report.pages.generation_page import generation_page
from reslens.tasks.report.pages.run_page import run_page
from reslens.tasks.report.summary_text import run_lines
from reslens.tasks.report.wording import signal_title
from tests.analysis.conftest import fewest_draws  # noqa: F401
from tests.cli.conftest import cli  # noqa: F401
from tests.report.runs import (
    BLANK,
    SCREENS,
    assert_readable,
    generation,
    with_columns,
    with_detections,
    with_detector,
    with_info,
    with_user_signals,
)
from tests.report.test_parts_page import page_with
from tests.stored import a_run, store
from tests.synthetic_context import synthetic_context_run

CODE_NAME = re.compile(r"[a-z]\w*_\w+|\w+\+[a-z]+|\b(?:rauq|cocoa)\b")
OTHER_SETTINGS = {"lens_layers": "0,1,2,3,4", "max_new_tokens": 9, "p_true": True, "bos": False}
OTHER_SETTINGS |= {"rules": ["checked_thoughts 2"]}


def sliced(run):
    """By a column that tells nearly every label. It returns the run with its analysis."""
    tells = run.rows.predictions["correct"].to_numpy() ^ (np.arange(60) % 10 == 0)
    run = with_columns(run, "predictions", extra=[f'{{"kind": {int(one)}}}' for one in tells])
    run = replace(run, sliced_by=("kind",))
    return run, analyse(run)


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    path, second = tmp_path_factory.mktemp("words") / "results.duckdb", a_run(12, "b" * 12, seed=1)
    store(path, a_run(12))
    store(path, with_info(second, settings=second.info.settings | OTHER_SETTINGS))
    return path


def text_of(page):
    """With all that is folded away, or only a pointer or a screen reader gets."""
    return page.evaluate(
        """() => {
          const main = document.querySelector("main").cloneNode(true);
          main.querySelectorAll(".key, .command, style").forEach((element) => element.remove());
          const texts = [...main.querySelectorAll("*")].flatMap((element) => [
            ...["alt", "title", "aria-label"].map((name) => element.getAttribute(name)),
            ...[...element.childNodes].map((node) => node.nodeValue),
          ]);
          return texts.join(" ");
        }"""
    )


@pytest.mark.usefixtures("fewest_draws")
def test_no_page_figure_or_summary_shows_a_name_from_the_code(visit, cli, db):  # noqa: F811
    run = a_run(60, accuracy=0.5, max_tokens=3, states=(1, 2), samples=2)
    run = with_detections(run, *[(at, None, at / 60, at > 50) for at in range(60)])
    run = with_detector(run, features=("embedding_probe", "semantic_entropy", "p_true", "rank@1"))
    runs = [
        sliced(with_user_signals(run, {"mine": np.arange(60.0)})),
        sliced(synthetic_context_run(60, entailment_signal=1, attention_signal=3)),
    ]
    texts = [signal_title(name) for name in MEANINGS]
    pages = [page_with([1], [2]), generation_page(generation([" a", " b"]), {})]
    compared = []
    for run, analysis in runs:
        slicings = slicings_of(run, analysis)
        pages.append(run_page(run, analysis, BLANK, slicings))
        texts += run_lines(RunSummary.from_json(analysis.summary.as_json())).values()
        compared.append(Compared(run.info, analysis.summary, analysis.metrics, slicing=slicings[0]))
    (_, of_tokens), (_, of_sentences) = runs
    figures = [
        roc_curve(of_tokens),
        diagnostics(of_tokens),
        sentence_roc(of_sentences.sentences, 2),
    ]
    texts += [text.get_text() for figure in figures for text in figure.findobj(Text)]
    pages.append(comparison_page(compared, {"comparison.png": b"", "settling.png": b""}))
    pages.append(reslens.diff("a", "b", db=db).report.read_bytes())
    for content in pages:
        page = visit(content)
        if page.locator(".sentence").count():
            page.locator(".sentence").first.click()
        texts.append(text_of(page))
    texts.append(cli("diff", "a", "b", "--db", db).out.replace(str(db.parent), ""))
    texts.append(cli("runs", "--db", db).out)
    assert "--lens-layers 0,1,2,3,4, --max-new-tokens 9, --p-true" in texts[-1]
    assert {name for text in texts for name in CODE_NAME.findall(text)} == set()


@SCREENS
def test_a_diff_opens_with_its_finding_and_fits_the_screen(visit, db, screen):
    diff = reslens.diff("a", "b", db=db)
    page = visit(diff.report.read_bytes(), **screen)
    expect(page.get_by_text(diff.finding)).to_be_in_viewport(ratio=1)
    first, second = (one.bounding_box() for one in page.locator(".example[open] table").all())
    assert first["y"] == second["y"] and first["x"] + first["width"] <= second["x"]
    assert_readable(page)
