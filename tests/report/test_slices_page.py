"""`--by` on a run's page."""

import json
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect
from sklearn.metrics import roc_auc_score

from reslens.tasks.analysis.analyse import analyse
from reslens.tasks.analysis.slices import slicings_of
from reslens.tasks.report.pages.run_page import run_page
from tests.report.runs import BLANK, SCREENS, assert_readable, with_columns, with_detections
from tests.synthetic import synthetic_run


@pytest.fixture(scope="module")
def sliced():
    """The detector is perfect on `easy`, guesses on `hard`, and errs on the two of `rare`."""
    run = synthetic_run(102, 3)
    tasks = np.array(["easy"] * 50 + ["hard"] * 50 + ["rare"] * 2)
    wrong = np.arange(102) % 2 == 0
    guesses = np.random.default_rng(0).random(102)
    score = np.select([tasks == "easy", tasks == "rare"], [wrong, ~wrong], guesses)
    extra = [json.dumps({"task": task}) for task in tasks]
    run = with_columns(run, "predictions", correct=~wrong, extra=extra)
    run = with_detections(run, *((at, None, value, None) for at, value in enumerate(score)))
    run = replace(run, sliced_by=("task",))
    analysis = analyse(run)
    layers = replace(analysis.summary.layers, gain=0.007, gain_low=-0.0004, gain_high=0.015)
    summary = replace(analysis.summary, verdicts={"control+trajectory": layers})
    analysis = replace(analysis, summary=summary)
    page = run_page(run, analysis, BLANK, slicings_of(run, analysis))
    return page, roc_auc_score(wrong[50:100], score[50:100])


@SCREENS
def test_the_main_signal_comes_first_and_its_worst_value_is_named(visit, sliced, screen):
    content, auc = sliced
    page = visit(content, **screen)
    worst = f"the detector does worst where task is “hard”, with an AUC of {auc:.3f}"
    expect(page.locator("#slices .finding")).to_contain_text(worst)
    table = page.locator(".slice-values")
    expect(table.locator("th").nth(2)).to_have_text("Detector")
    cells = table.locator("td:nth-child(3)")
    expect(cells).to_contain_text(["1.000", f"{auc:.3f}", "0.000*"])
    assert "*" not in cells.first.inner_text()

    table.evaluate("table => { table.scrollIntoView(); table.parentNode.scrollLeft = 9999 }")
    assert table.evaluate("table => table.parentNode.scrollLeft") > 0
    expect(table.get_by_role("cell", name="hard")).to_be_in_viewport(ratio=0.99)
    assert_readable(page)


@SCREENS
def test_an_end_under_0_shows_it_and_the_commands_make_the_whole_page(visit, sliced, screen):
    page = visit(sliced[0], **screen)
    expect(page.get_by_text("95% interval -0.0004 to +0.015")).to_be_visible()
    page.get_by_role("link", name="Settings").click()
    expect(page.locator(".command")).to_be_in_viewport()
    run, report = page.inner_text(".command").splitlines()
    assert run.startswith("reslens run ") and report == "reslens report synthetic --by task"
