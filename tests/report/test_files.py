import csv
import io
import re
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from reslens.core.files import write_files
from reslens.storage.records import Rows
from reslens.storage.run_settings import RunSettings
from reslens.storage.run_summary import RunSummary
from reslens.tasks.analysis.analyse import analyse
from reslens.tasks.report.compared_runs import run_labels, with_links
from reslens.tasks.report.report_files import (
    comparison_report,
    for_sharing,
    generation_report,
    run_report,
)
from reslens.tasks.report.tables.csv_tables import comparison_csv
from reslens.tasks.report.wording import size_label
from tests.report.runs import (
    AWKWARD,
    PHONE,
    assert_readable,
    compared,
    generation,
    page_of,
    with_info,
)
from tests.synthetic import synthetic_run

pytestmark = [
    pytest.mark.draws,
    pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning"),
]


def assert_files(files, figures, *others):
    names = {f"{figure}.{ending}" for figure in figures for ending in ("png", "pdf")}
    assert set(files) == {"report.html", *names, *others}
    assert all(files[f"{figure}.png"].startswith(b"\x89PNG") for figure in figures)
    assert all(files[f"{figure}.pdf"].startswith(b"%PDF") for figure in figures)


def assert_fits_with_its_images(page):
    assert_readable(page)
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth > 0)")


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"n": 80, "n_layers": 81, "max_tokens": 3, "samples": 2}, "Gain from the layers"),
        ({"n": 10, "n_layers": 3, "accuracy": 1.0}, "Every answer is correct"),
        ({"n": 1, "n_layers": 3, "accuracy": 0.0}, "Every answer is wrong"),
        ({"n": 5, "n_layers": 3, "unlabelled": 5}, "No answer has a label"),
        ({"n": 0, "skipped": 3}, "No example was scored"),
    ],
)
def test_every_kind_of_run_gets_all_its_files(visit, options, says):
    run = synthetic_run(**options)
    files = run_report(run, analyse(run))
    figures = ["cross_entropy_by_layer", "final_distribution", "roc", "diagnostics"]
    figures += ["early_exit"] if options["n"] else []
    figures += ["settling"] if options["n"] == 80 else []  # which takes both classes
    assert_files(files, figures)
    assert b"/Type3" not in files["roc.pdf"]
    page = visit(files["report.html"], **PHONE)
    expect(page.locator("#finding")).to_contain_text(says)
    assert not re.search(r"\b(None|nan|NaN|undefined)\b", page.inner_text("main"))
    assert_fits_with_its_images(page)


def test_a_generation_gets_the_same_files_each_time(visit):
    run = generation(["", "東", "京", " 🙂", "\n"], prompt="x" * 5000)
    files = generation_report(run)
    assert_files(files, ["token_cross_entropy", "token_layers"])
    assert generation_report(run) == files
    assert_fits_with_its_images(visit(files["report.html"], **PHONE))


def test_a_generation_without_tokens_gets_a_page_that_says_so(visit):
    run = generation(["a"])
    for rows in (Rows(), Rows(predictions=run.rows.predictions)):
        files = generation_report(replace(run, rows=rows))
        assert_files(files, [])
        expect(visit(files["report.html"]).locator("#finding")).to_contain_text("No token")


def test_any_mix_of_runs_is_compared_side_by_side(visit):
    runs = [
        synthetic_run(60, 3, run_id="a"),
        with_info(synthetic_run(30, 81, run_id="b"), model=AWKWARD[1], parameters=70 * 10**9),
        with_info(synthetic_run(5, 3, accuracy=1.0, max_tokens=2), dataset="$\\frac{$ 東京 🙂"),
        with_info(synthetic_run(0, 3, run_id="d"), status="failed"),
        synthetic_run(4, 3, unlabelled=4, run_id="e"),
    ]
    files = comparison_report([compared(run) for run in runs])
    assert_files(files, ["comparison", "settling"], "comparison.csv")
    rows = list(csv.DictReader(io.StringIO(files["comparison.csv"].decode())))
    assert [row["auc"] == "" for row in rows] == [False, False, True, True, True]
    assert float(rows[0]["accuracy"]) == runs[0].rows.predictions["correct"].to_numpy().mean()
    page = visit(files["report.html"], **PHONE)
    expect(page.locator("#runs tbody tr")).to_contain_text(
        [f"{float(rows[0]['auc']):.3f}", AWKWARD[1], "100.0%", "not complete: failed", "No labels"]
    )
    expect(page.locator("#runs th").filter(has_text="Settings that differ")).to_have_count(1)
    expect(page.locator("#runs tbody tr").first).to_contain_text("--match exact")
    assert_fits_with_its_images(page)


def test_a_comparison_and_its_runs_link_to_each_other(visit, tmp_path):
    runs = [with_info(synthetic_run(6, 3, run_id=name), dataset=name * 2) for name in "abc"]
    files = comparison_report([compared(run) for run in runs])
    tables = {"comparison-1": files["comparison.csv"], "comparison-2": b"run_id\nbb,\nx,b,"}
    content = page_of(runs[1])
    linked = with_links(content, "b", tables)
    assert with_links(linked, "b", tables) == linked and with_links(linked, "b", {}) == content
    write_files(tmp_path / "comparison-1", files)
    write_files(tmp_path / "b", {"report.html": linked})
    page = visit(tmp_path / "comparison-1" / "report.html")
    expect(page.locator("h1")).to_have_text("model on 3 data sets")
    page.locator("#runs a").nth(1).click()
    expect(page.locator("h1")).to_have_text("model on bb")
    page.get_by_role("link", name="Comparison").click()
    expect(page.locator(".kicker")).to_contain_text("comparison of 3 runs")


def test_no_report_holds_a_path_of_the_authors():
    private = {
        "model": "/home/ann/m",
        "dataset": "../ann/d.csv",
        "command": "reslens run --detector ~ann/d",
    }
    scored, written = (
        with_info(run, **private) for run in (synthetic_run(6, 3), generation(["a"]))
    )
    reports = (
        run_report(scored, analyse(scored)),
        generation_report(written),
        comparison_report([compared(scored)]),
    )
    for files in reports:
        assert b"--detector d<" in files["report.html"]
        assert not any(b"ann/" in content for content in files.values())


@pytest.mark.parametrize(
    ("command", "shared"),
    [
        ("--model org/Qwen2.5-0.5B --dataset org/set", None),
        ("--template '--lens /a/b' --system a/b.c -- --model /a/b", None),
        ("--model ./a/m/ --dataset a/b.csv --limit 3", "--model m --dataset b.csv --limit 3"),
        ("--lens a/tuned --shots-from '/a b/c d.csv'", "--lens tuned --shots-from 'c d.csv'"),
        ("--detector '/it'\"'\"'s/d.json' --text 'a  b'", "--detector d.json --text 'a  b'"),
        ("--dataset /a/idioms", "--dataset ./idioms"),  # which is not the built-in one
        ("--signal /a/s.py:f --grader a.b:g", "--signal s.py:f --grader a.b:g"),
        ("--dataset 'C:\\a\\b.csv' --labels /a/l.csv", "--dataset b.csv --labels l.csv"),
    ],
)
def test_a_shared_command_loses_its_folders_and_nothing_else(command, shared):
    info = replace(synthetic_run(0).info, command=f"reslens run {command}")
    assert for_sharing(info).command == f"reslens run {shared or command}"


def test_a_models_folder_is_told_from_a_hub_id_by_its_revision():
    info = replace(
        synthetic_run(0).info, model="ann/m", settings=RunSettings.of({"shots_from": "/ann/s.csv"})
    )
    assert (for_sharing(info).model, dict(for_sharing(info).settings)) == (
        "ann/m",
        {"shots_from": "s.csv"},
    )
    assert for_sharing(replace(info, model_revision="0" * 64)).model == "m"


def test_runs_without_an_auc_can_be_compared():
    files = comparison_report([compared(synthetic_run(0, 3))])
    assert b"No run has an AUC" in files["report.html"]


@pytest.mark.parametrize(
    ("name", "cell"),
    [("=1+1", "'=1+1"), (" @a", "' @a"), ("-a", "'-a"), ("\t=a", "\\t=a"), ('a,"b"', 'a,"b"')],
)
def test_no_name_becomes_a_formula_and_numbers_stay_numbers(name, cell):
    run = compared(with_info(synthetic_run(2, 3), model=name))
    table = comparison_csv(
        [replace(run, summary=RunSummary.from_json(run.summary.as_json() | {"gain": -0.5}))]
    )
    (row,) = csv.DictReader(io.StringIO(table.decode()))
    assert (row["model"], row["gain"]) == (cell, "-0.5")


def test_labels_are_as_short_as_tells_the_runs_apart():
    models = ["org/big", "one/same", "two/same", "/folder/twice/", "/folder/twice/"]
    runs = [compared(synthetic_run(0, model=name, run_id=f"r{i}")) for i, name in enumerate(models)]
    assert run_labels(runs) == ["big", "one/same", "two/same", "twice (r3)", "twice (r4)"]
    settings = [{}, {"lens": "f00d", "lens_name": "own.safetensors"}, {"shots": 5}]
    runs = [
        replace(runs[0], info=replace(runs[0].info, settings=RunSettings.of(own)))
        for own in settings
    ]
    assert run_labels(runs) == ["big", "big, own.safetensors", "big (--shots 5)"]
    sizes = [size_label(count) for count in (900, 124_439_808, 999_900_000, 1_557_611_200)]
    assert sizes == ["900", "124M", "1B", "1.56B"]
