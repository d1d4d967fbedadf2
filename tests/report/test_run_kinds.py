"""What a run's page says of each kind of run, to a reader who has nothing else."""

import json

import numpy as np
import pytest
from playwright.sync_api import expect

from reslens.storage.records import CHOICES, EMBEDDINGS, table_of
from reslens.tasks.analysis.analyse import analyse
from reslens.tasks.analysis.results import MEANINGS
from reslens.tasks.report.pages import listing
from reslens.tasks.report.pages.comparison_page import comparison_page
from tests.report.runs import (
    AWKWARD,
    PHONE,
    as_shown,
    assert_readable,
    column,
    compared,
    page_of,
    with_columns,
    with_detections,
    with_detector,
    with_info,
    with_rows,
    with_user_signals,
)
from tests.synthetic import synthetic_run


def detected(run):
    """By a detector that doubts each example more than the one before, and flags the last fifth."""
    n = len(run.rows.predictions)
    return with_detections(run, *[(at, None, at / n, at >= 0.8 * n) for at in range(n)])


@pytest.fixture(scope="module")
def rich():
    run = detected(synthetic_run(80, 3, max_tokens=3, states=(1, 2), samples=4))
    run = with_detector(
        run, threshold=0.795, max_error=0.1, dataset="a.csv", caveats=("it is <odd>",)
    )
    return run, analyse(run), page_of(run)


def test_the_verdicts_and_the_detectors_record_are_stated(visit, rich):
    _, analysis, content = rich
    page, summary = visit(content), analysis.summary.as_json()
    expect(page.locator("#verdict")).to_have_text(summary["verdict"])
    expect(page.locator("#probe-verdict")).to_have_text(summary["probe_verdict"])
    expect(page.locator("#method")).to_contain_text("repeated with 6 random splits")
    merits = page.locator(".figures-of-merit b").all_text_contents()
    expect(page.locator("header + section > :first-child")).to_have_text(
        summary["settling"]["text"]
    )
    assert merits.pop(2) == f"{summary['settling']['difference']:+z.2f}"
    assert merits[2:] == [f"{summary['gain']:+z.3f}", f"{summary['probe_gain']:+z.3f}", "16"]
    assert merits[2] in summary["verdict"] and merits[3] in summary["probe_verdict"]
    expect(page.locator("#detector")).to_contain_text("threshold of 79.5%")
    expect(page.locator("#detector")).to_contain_text(summary["detector"]["message"])
    expect(page.locator("#detector")).to_contain_text("a labelled run on a.csv")
    expect(page.locator("#method .warning")).to_have_text("It is <odd>.")
    page.select_option("#score", "detector")
    expect(page.locator("#threshold-value")).to_have_text("79.5%")
    expect(page.locator("#kept")).to_contain_text("64 of 80 kept")


def test_the_examples_sort_by_their_settling_depth(visit, rich):
    _, analysis, content = rich
    page = visit(content, "#sort=settles&order=descending")
    deepest = sorted(analysis.examples.scores["settling_depth"], reverse=True)[:15]
    assert list(map(float, column(page, 8))) == pytest.approx(deepest, abs=0.051)


@pytest.mark.parametrize("chat", [False, True])
def test_an_example_is_shown_and_found_as_the_model_was_asked_it(visit, chat):
    run = synthetic_run(2, 3)
    cells = {"prompt": ["Lyon", "Kyiv"], "emitted": [" Peru"] * 2, "extra": ['{"kind":"city"}'] * 2}
    settings = {"template": "The {kind} of {name} is in", "template_columns": {"prompt": "name"}}
    settings |= {"chat": chat, "system": "Be brief." * chat}
    run = with_info(
        with_columns(run, "predictions", **cells), settings=run.info.settings | settings
    )
    page = visit(page_of(run))
    page.fill("#search", "city of Kyiv is in Peru")
    assert column(page, 2) == ["Kyiv"]
    asked = ["Be brief."] * chat + ["The city of Kyiv is in"]
    expect(page.locator("#example .rl-prompt")).to_have_text(asked)
    expect(page.locator("#example .rl-role")).to_have_text(["system", "user", "assistant"] * chat)


def test_every_signal_has_its_meaning_metrics_and_cost_on_a_phone_too(visit, rich):
    _, analysis, content = rich
    page = visit(content, **PHONE)
    found = page.locator("#signals tbody tr").evaluate_all(
        """rows => rows.map((row) =>
          [...row.querySelectorAll("code, small, .number")].map((cell) => cell.innerText))"""
    )
    rows = {name: cells for name, *cells in found}
    assert {"control", "control+probe", "detector", "semantic_entropy"} < set(rows)
    meanings = MEANINGS | {"control": f"a classifier on {analysis.control_reads}"}
    assert all(cells[0] == meanings[name] for name, cells in rows.items())
    control = analysis.metric("control")
    numbers = [f"{getattr(control, key):z.3f}" for key in ("auprc", "prr", "aurc", "brier", "ece")]
    assert rows["control"][3:] == [*numbers, f"{control.cost:.1f}"]
    assert_readable(page)


def test_an_example_shows_its_samples(visit, rich):
    run, _, content = rich
    page = visit(content, "#example=2")
    drawn = [row for row in run.rows.samples.to_pylist() if row["example_id"] == 2]
    expect(page.locator(".samples td.text")).to_have_text([row["text"].strip() for row in drawn])
    expect(page.locator("#example")).to_contain_text(f"{sum(r['agrees'] for r in drawn)} of 4 mean")


def test_the_terms_are_explained_truly_for_the_runs_method(visit):
    exact = visit(page_of(synthetic_run(6, 3))).inner_text("main")
    for sentence in ("Cross-entropy is how unsure", "An AUC is the chance", "answer exactly"):
        assert sentence in exact
    assert "several tokens" not in exact and "repl" not in exact
    run = synthetic_run(6, 3, max_tokens=3)
    fitted = run.info.settings | {"lens": "f00d", "lens_name": "mine.safetensors"}
    text = visit(page_of(with_info(run, settings=fitted))).inner_text("main")
    for sentence in ("several tokens", "words in a row", "fitted lens mine.safetensors"):
        assert sentence in text
    assert "logit lens" in exact and "logit lens" not in text


def test_the_task_the_grading_and_the_settings_are_explained(visit):
    run = with_columns(synthetic_run(1, 3), "predictions", prompt=["piece of"], expected=["cake"])
    run = with_info(run, dataset="epie", settings=run.info.settings | {"shots": 2, "probe": True})
    for content in (comparison_page([compared(run)], {"comparison.png": b""}), page_of(run)):
        page = visit(content)
        expect(page.locator("#task")).to_contain_text("The task is to finish an idiom.")
        expect(page.locator("#task")).to_contain_text("2 shots. A shot is a worked example")
        expect(page.locator("dt:text-is('grading') + dd small")).to_have_text(
            "Version 2 of the rule “exact”. An answer is correct if it spells an accepted answer "
            "exactly."
        )
        explained = page.locator("h3:text-is('Settings') + dl small")
        expect(explained).to_have_count(len(run.info.settings))
    expect(page.locator("#task")).to_contain_text("expected to “piece of” is “cake”")


def test_a_detector_without_a_threshold_gets_no_word_on_flags(visit):
    run = with_detections(synthetic_run(4, 3), *[(at, None, at / 4, None) for at in range(4)])
    page = visit(page_of(with_detector(run, threshold=None, features=["probe@2"], method="reply")))
    expect(page.locator("#detector")).to_contain_text("fitted to the model's own replies")
    expect(page.locator("#detector")).to_contain_text("It reads the hidden states.")
    assert "flag" not in (page.inner_text("#finding") + page.inner_text("#examples")).lower()


def test_a_users_signal_has_its_verdict_its_row_and_its_slider(visit):
    run = synthetic_run(80, 3, final_signal=0)
    wrong = ~run.rows.predictions["correct"].to_numpy()
    name = AWKWARD[1]
    run = with_user_signals(run, {name: wrong + np.arange(80) / 100})
    entry = compared(run)
    signal = entry.summary.as_json()["evaluated"][name]
    gain = f"{signal['gain']:+.3f}"
    page = visit(page_of(run), **PHONE)
    expect(page.locator(".user-verdict")).to_contain_text(
        f"has an AUC of 1.000. {signal['verdict']}"
    )
    expect(page.locator(".figures-of-merit div").last).to_contain_text(f"Gain from “{name}”{gain}")
    expect(page.locator("#signals tbody code").first).to_have_text(name)
    page.select_option("#score", name)
    expect(page.locator("#kept")).to_contain_text("0 of them wrong")
    assert_readable(page)
    page = visit(comparison_page([entry], {"comparison.png": b""}), **PHONE)
    cells = page.locator("#user-signals td")
    expect(cells).to_contain_text([f"“{name}”", "model", "1.000", gain])


def test_layers_that_point_the_wrong_way_are_named(visit):
    run = synthetic_run(20, 4)
    sign = np.where(run.rows.predictions["correct"].to_numpy(), -1, 1)
    by_layer = 2 + np.outer(sign, [1, -1, -1, 1, 1])
    page = visit(page_of(with_columns(run, "layers", cross_entropy=by_layer.ravel())))
    expect(page.locator("#misleading")).to_contain_text("At layers 1 to 2 the")
    by_chance = np.tile(1.0 * (np.arange(20) % 2)[:, None], 5)
    run = with_columns(run, "predictions", correct=[True] * 9 + [False] * 11)
    run = with_columns(run, "layers", cross_entropy=1 - by_chance.ravel())
    assert 0.4 < analyse(run).summary.as_json()["auc"] < 0.5
    assert b"misleading" not in page_of(run)


def test_a_run_that_lacks_the_control_claims_no_gain(visit):
    run = with_rows(synthetic_run(80, 3), embeddings=EMBEDDINGS.empty_table())
    page = visit(page_of(run))
    expect(page.locator("#verdict")).to_contain_text("control")
    merits = ["Accuracy", "Final-layer AUC", "Settling, wrong minus correct"]
    expect(page.locator(".figures-of-merit span")).to_have_text(merits)
    expect(page.locator("#settling")).to_contain_text("No verdict on the settling depths")


def test_an_unlabelled_run_is_ranked_by_its_detector_even_in_a_sample(visit, monkeypatch):
    monkeypatch.setattr(listing, "MAX_EXAMPLES", 30)
    page = visit(page_of(detected(synthetic_run(200, 3, unlabelled=200))))
    assert column(page, 1) == [str(at) for at in range(199, 184, -1)]
    expect(page.locator("#kept")).to_have_text("160 of 200 kept (80.0%).")
    expect(page.locator("#detector")).to_contain_text("between 79.5% and 80.0%")
    expect(page.locator("#example")).to_contain_text("Unlabelled.")
    expect(page.locator("#verdict, #signals, .wrong, .correct")).to_have_count(0)


def test_an_answer_without_a_label_counts_as_neither_right_nor_wrong(visit):
    run = with_columns(synthetic_run(5, 3), "predictions", correct=[True, None, False, None, True])
    page = visit(page_of(run))
    expect(page.locator("#finding")).to_contain_text("2 of 3 answers right. Another 2 had no label")
    page.locator("#threshold").press("End")
    expect(page.locator("#kept b")).to_have_text(["5 of 5 kept", "1 of the 3 with a label wrong"])
    for name, found in (("Wrong", "2"), ("Correct", "04"), ("Unlabelled", "13")):
        page.select_option("#filter", label=name)
        assert column(page, 1) == list(found)


def test_replies_that_are_cut_off_or_empty_are_counted_and_found(visit):
    reasons, emitted = ["end", "length", "length", "newline"], [" ", "a", "b", "c"]
    run = synthetic_run(4, 3, max_tokens=2)
    page = visit(page_of(with_columns(run, "predictions", finish_reason=reasons, emitted=emitted)))
    warnings = ["2 of 4 replies were cut off", "1 of 4 replies are empty"]
    expect(page.locator("#finding .warning")).to_contain_text(warnings)
    expect(page.locator(".figures-of-merit")).to_contain_text("2 cut off; 1 empty")
    page.select_option("#filter", label="Cut off")
    assert column(page, 1) == ["1", "2"]
    expect(page.locator("#example")).to_contain_text("was cut off")


@pytest.mark.parametrize("kept", [0, 2])
def test_answers_without_a_token_are_accounted_for(visit, kept):
    run = synthetic_run(3, 3)
    tables = {"tokens": run.rows.tokens[:kept], "layers": run.rows.layers[: 4 * kept]}
    page = visit(page_of(with_rows(run, **tables)))
    expect(page.locator("#list tbody tr")).to_have_count(kept)
    expect(page.locator("#tokenless")).to_contain_text(["1 answer without"] if kept else [])


def test_an_example_shows_its_conversation_thinking_and_choices_as_text(visit):
    turns = [{"role": "user", "content": text} for text in AWKWARD * 2]
    run = synthetic_run(2, 1, max_tokens=2)
    run = with_columns(
        run, "predictions", messages=[json.dumps(turns), None], thinking=[AWKWARD[0], None]
    )
    choices = [
        (0, 0, AWKWARD[1], -0.5, 1, True, False, [0.0, 1.0]),
        (0, 1, "B", -2.25, 1, False, True, [1.0, 0.0]),
    ]
    choices = table_of(CHOICES, (dict(zip(CHOICES.names, row, strict=True)) for row in choices))
    page = visit(page_of(with_rows(run, choices=choices)), **PHONE)
    prompts = page.locator("#example .rl-prompt")
    assert prompts.all_text_contents() == list(map(as_shown, AWKWARD * 2))
    expect(prompts.filter(visible=True)).to_have_count(12)
    page.get_by_text("8 more turns").tap()
    expect(prompts.filter(visible=True)).to_have_count(20)
    expect(page.locator("#example .thinking p")).to_have_text(AWKWARD[0])
    cells = [f"{AWKWARD[1]} (chosen)", "0.50", "1", "B (expected)", "2.25", "1"]
    expect(page.locator(".choices td")).to_have_text(cells)
    lines = page.locator("[aria-label*=choice] polyline")
    rises = lines.evaluate_all("lines => lines.map(({points}) => points[1].y < points[0].y)")
    assert rises == [True, False]
    assert page.evaluate("window.ran") is None
    assert_readable(page)
