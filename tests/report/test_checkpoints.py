"""Sweeps over checkpoints, against the training step."""

import csv
import io
import re
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pyarrow.compute as pc
import pytest
from playwright.sync_api import expect

from reslens.tasks.report.compared_runs import (
    Checkpoint,
    checkpoints_of,
    courses_of,
    run_labels,
    with_checkpoints,
)
from reslens.tasks.report.figures.comparison_figure import comparison
from reslens.tasks.report.pages.comparison_page import comparison_page
from reslens.tasks.report.report_files import comparison_report, for_sharing
from reslens.tasks.report.signal_metrics import auc_by_layer
from tests.report.runs import PHONE, assert_readable, compared, with_columns
from tests.synthetic import synthetic_run

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
STEPS = (1000, 20, 0)


@pytest.fixture(scope="module")
def runs():
    return [
        compared(synthetic_run(20, 3, seed=n, run_id=f"r{n}", model=f"/home/ann/checkpoint-{n}"))
        for n in STEPS
    ]


def renamed(run, **fields):
    return replace(run, info=replace(run.info, **fields))


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("out/checkpoint-{}", 500),
        ("EleutherAI/pythia-160m@step{}", 500),
        ("allenai/OLMo-2-0425-1B@stage1-step{0}-tokens{0}B", 500),
        ("step9/global_step_{}/hf", 500),
        ("org/tiny-intermediate-step-{}K-105b", 500_000),
    ],
)
def test_the_step_is_read_from_the_name(name, step):
    later, earlier, final = checkpoints_of([name.format(500), name.format(0), "out/final"])
    assert (later, earlier, final) == (Checkpoint("", step), Checkpoint("", 0), None)


def test_one_step_of_each_size_is_no_sweep_over_checkpoints():
    assert checkpoints_of(["org/70m@step5", "org/160m@step9", "org/70m@step5"]) == [None] * 3
    assert checkpoints_of(["org/footstep1", "org/footstep2"]) == [None] * 2


def test_the_figure_holds_each_runs_numbers_in_order_of_step(runs):
    accuracy, auc, _, by_layer, _ = comparison(with_checkpoints(runs)).axes
    for axes, key in ((accuracy, "accuracy"), (auc, "auc")):
        expected = sorted(
            [step, run.estimate(key).value] for step, run in zip(STEPS, runs, strict=True)
        )
        assert axes.lines[0].get_xydata().tolist() == expected
    curves = [auc_by_layer(run.metrics, "cross_entropy").auc.tolist() for run in runs[::-1]]
    assert by_layer.images[0].get_array().T.tolist() == curves


def test_runs_with_the_final_layer_alone_get_no_map(runs):
    final = [replace(run, metrics=run.metrics.filter(pc.field("layer") == 3)) for run in runs]
    assert len(comparison(with_checkpoints(final)).axes) == 3


def test_trainings_data_sets_and_settings_each_get_a_line(runs):
    other = [renamed(run, model=run.info.model.replace("ann", "lr2")) for run in runs]
    shots = [renamed(run, settings=run.info.settings | {"shots": 5}) for run in other]
    data = [renamed(run, dataset="more.csv") for run in runs]
    courses = courses_of(with_checkpoints([*runs, *other, *shots, *data]))
    assert [course.name for course in courses] == [
        *("ann on synthetic", "lr2 on synthetic", "lr2 on synthetic (--shots 5)"),
        "ann on more.csv",
    ]
    assert {tuple(course.steps) for course in courses} == {(0, 20, 1000)}
    shared = [replace(run, info=for_sharing(run.info)) for run in with_checkpoints(runs + other)]
    assert run_labels(shared)[::3] == ["ann/checkpoint-1000", "lr2/checkpoint-1000"]


def test_runs_of_one_size_are_not_joined_as_if_they_were_sizes(runs):
    sizes = (1, 1, 2)
    mixed = [renamed(run, parameters=size) for run, size in zip(runs, sizes, strict=True)]
    assert all(len(line.get_xdata()) == 1 for line in comparison(mixed).axes[0].lines)


def test_the_page_and_the_table_give_the_steps_and_no_folder(runs, visit):
    files = comparison_report(runs)
    rows = csv.DictReader(io.StringIO(files["comparison.csv"].decode()))
    assert [int(row["step"]) for row in rows] == list(STEPS)
    page = visit(files["report.html"], **PHONE)
    expect(page.locator("h1")).to_have_text("3 checkpoints on 1 data set")
    expect(page.locator("#runs tbody tr")).to_contain_text(["step 0", "step 20", "step 1,000"])
    assert not re.search(r"\bann\b", page.inner_text("main"))
    assert_readable(page)


@pytest.fixture(scope="module")
def levels():
    """By its accuracy, a run that gets the first so many of 100 examples right."""
    run = synthetic_run(100, 3)
    return {
        share: compared(with_columns(run, "predictions", correct=np.arange(100) < 100 * share))
        for share in (0, 0.25, 0.5)
    }


@pytest.mark.parametrize(
    ("accuracies", "screen", "trend"),
    [
        (
            (0, 0.25, 0.5),
            {},
            r"still improve: .* 25.0% at step 1,000 to 50.0% at step 143,000, \+25.0 .* has risen",
        ),
        ((0, 0.5, 0.5), PHONE, r"not clearly better or worse .*, \+0.0 points .* has risen"),
        ((0.25, 0.5, 0), PHONE, r"is worse than the one before: .* -50.0 points .* has fallen"),
    ],
)
def test_the_page_opens_with_the_trend_and_names_why_a_run_has_no_verdict(
    levels, visit, accuracies, screen, trend
):
    runs = [
        renamed(levels[share], model=f"org/m@step{step}", run_id=f"r{step}")
        for share, step in zip(accuracies, (0, 1000, 143_000), strict=True)
    ]
    page = visit(comparison_report(runs[::-1])["report.html"], **screen)
    expect(page.locator("#finding > :first-child")).to_have_text(re.compile(trend))
    expect(page.locator("#runs")).to_contain_text("No answer is correct")
    assert "Too few" not in page.text_content("main")
    assert_readable(page)


@pytest.mark.parametrize(
    ("directions", "claim"),
    [
        (["later", "earlier", None], "later than correct ones in 1 of 3 runs, and earlier in 1,"),
        ([None] * 3, "No run gives evidence that wrong answers settle later than correct ones."),
        (["earlier"] * 3, "settle later than correct ones; in 3 they settle earlier."),
    ],
)
def test_a_comparison_counts_the_runs_that_settle_later(runs, directions, claim):
    planted = [
        replace(run, summary=replace(run.summary, settling=replace(settling, direction=direction)))
        for run, direction in zip(runs, directions, strict=True)
        if (settling := run.summary.settling)
    ]
    assert claim in comparison_page(planted, {"comparison.png": b""}).decode()


def test_each_checkpoint_is_labelled(runs):
    steps = [0, 1, 8, 64, 512, 1000, 8000, 64_000, 128_000, 143_000]
    many = [renamed(runs[0], model=f"m@step{step}", run_id=f"r{step}") for step in steps]
    accuracy, _, _, by_layer, _ = comparison(with_checkpoints(many)).axes
    expected = ["0", "1", "8", "64", "512", "1K", "8K", "64K", "128K", "143K"]
    for axes in (accuracy, by_layer):
        assert [label.get_text() for label in axes.get_xticklabels()] == expected
        boxes = [label.get_window_extent() for label in axes.get_xticklabels()]
        assert not any(left.overlaps(right) for left, right in pairwise(boxes))


def test_a_shared_page_keeps_a_hub_id_with_its_revision(runs):
    for model in ("org/m@step1", "org/m@refs/pr/1"):
        info = replace(runs[0].info, model=model, command=f"reslens run --model {model}")
        assert for_sharing(info) == info
        assert run_labels([replace(runs[0], info=info)]) == [model.removeprefix("org/")]
