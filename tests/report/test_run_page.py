from collections import defaultdict
from dataclasses import replace

import pyarrow.compute as pc
import pytest
from playwright.sync_api import expect

from reslens.tasks.analysis.analyse import analyse
from reslens.tasks.report.pages import listing as examples
from tests.report.runs import (
    AWKWARD,
    PHONE,
    SCREENS,
    as_shown,
    assert_readable,
    column,
    hits,
    page_of,
    with_columns,
    with_detections,
    with_info,
)
from tests.synthetic import synthetic_run


@pytest.fixture(scope="module")
def six():
    """By rising score: right, wrong, right, right, wrong, wrong. The slider starts after three."""
    scores = [0.3, 2.0, 0.1, 0.9, 0.2, 3.0]
    run = synthetic_run(6, 3, skipped=2)
    run = with_columns(
        run,
        "predictions",
        prompt=["Fit as a", "Carpe", "Great minds think", "Piece of", "Break a", "Kick the"],
        correct=[True, False, True, True, False, False],
        cross_entropy=scores,
    )
    run = with_columns(run, "tokens", cross_entropy=scores)
    return with_columns(
        run,
        "layers",
        cross_entropy=[score + 3 - layer for score in scores for layer in range(4)],
        top_token=[f"top{example}.{layer}" for example in range(6) for layer in range(4)],
    )


@pytest.fixture(scope="module")
def searched(six):
    prompts = ["5 of", "I don't", "Great minds think", "It’s a café", "Break a", "Kick the"]
    emitted = [" x", " x", " alike", " x", " x", " x"]
    expected = ["y", "y", "alike", "y", "leg", "y"]
    texts = {"prompt": prompts, "emitted": emitted, "expected": expected, "group_id": ["g"] * 6}
    return page_of(with_columns(six, "predictions", **texts))


def test_page_states_finding_skips_and_how_to_reproduce(visit, six):
    page = visit(page_of(six))
    # Of nine pairs of a wrong and a right answer, the wrong one scores higher in seven.
    expect(page.locator("#finding")).to_contain_text("3 of 6 answers right")
    expect(page.locator("#finding")).to_contain_text("0.778")
    expect(page.locator("#verdict")).to_contain_text("Too few examples")
    expect(page.locator("#skipped")).to_contain_text("2 examples skipped")
    expect(page.locator("#skipped")).to_contain_text("the prompt is empty")
    expect(page.locator(".command")).to_have_text(six.info.command)
    expect(page.locator("#sample, .warning:visible")).to_have_count(0)


def test_examples_can_be_searched_sorted_and_filtered(visit, six):
    page = visit(page_of(six))
    page.fill("#search", "GREAT minds")
    assert column(page, 2) == ["Great minds think"]
    page.fill("#search", "no such prompt")
    expect(page.locator("#count")).to_have_text("No example matches.")
    page.fill("#search", "")
    page.click("[data-sort=score]")
    assert column(page, 1) == list("240315")
    page.click("[data-sort=score]")
    assert column(page, 1) == list("513042")
    page.select_option("#filter", label="Confidently wrong")
    assert column(page, 2) == ["Break a"]
    page.select_option("#filter", label="Unsure but right")
    assert column(page, 2) == ["Piece of"]


def test_choosing_an_example_shows_every_layer(visit, six):
    page = visit(page_of(six))
    page.get_by_role("cell", name="Piece of").click()
    expect(page.locator(".rl-layer .rl-word")).to_have_text([f"top3.{n}" for n in range(4)])
    expect(page.locator(".rl-nats")).to_have_text(["3.90", "2.90", "1.90", "0.90"])


def test_layers_keep_their_numbers_where_only_some_were_read(visit, six):
    run = with_columns(six, "layers", rank=[9, 9, 1, 1] * 6)
    layers = run.rows.layers.filter(pc.field("layer") != 1)
    run = replace(run, rows=replace(run.rows, layers=layers))
    page = visit(page_of(with_info(run, settings=run.info.settings | {"lens_layers": "0,2,3"})))
    expect(page.locator("#method")).to_contain_text("read after layers 0, 2, 3 alone")
    page.get_by_role("cell", name="Piece of").click()
    expect(page.locator(".rl-layer > :first-child")).to_have_text(["L0", "L2", "L3"])
    page.get_by_role("button", name="layer 2").click()
    expect(page.locator(":focus")).to_contain_text("top3.2")


def test_focus_moves_without_selecting_and_tab_reaches_the_tokens(visit, six):
    page = visit(page_of(six))
    prompt = page.locator("#example .rl-prompt")
    page.locator("[data-sort]").last.focus()
    for key in ("Tab", "ArrowDown", "Alt+ArrowDown"):
        page.keyboard.press(key)
    expect(page.locator(":focus")).to_contain_text("Carpe")
    expect(prompt).to_have_text("Fit as a")
    for key in ("Enter", "ArrowDown", "Tab"):
        page.keyboard.press(key)
    expect(page.locator("#example .rl-token")).to_be_focused()
    expect(prompt).to_have_text("Carpe")


@SCREENS
def test_search_finds_what_a_reader_types(visit, searched, screen):
    page = visit(searched, **screen)
    for query, found in {
        "Great minds think alike": "2",  # with what it emitted
        "break a  leg": "4",  # and with what was expected
        "think great": "2",
        "don’t": "1",
        "it's": "3",
        "cafe": "3",
        "tmind": "",  # it would take leaving out a space
        "#5": "5",
        "Example 4": "4",
        "5": "50",  # the example of that number first
    }.items():
        page.fill("#search", query)
        assert column(page, 1) == list(found), query


@SCREENS
def test_search_highlights_its_hits(visit, searched, screen):
    page = visit(searched, **screen)
    page.fill("#search", "CAFE")
    assert hits(page) == ["café"] * 2  # in the list, and in the example
    page.fill("#search", "think great")
    assert set(hits(page)) == {"Great", "think"}
    page.fill("#search", "")
    assert hits(page) == []


@SCREENS
def test_an_example_shows_that_only_its_first_token_is_read(visit, six, screen):
    run = with_columns(six, "tokens", token=[" bath"] * 6)
    run = with_columns(run, "predictions", emitted=[" bathwater"] + [" bath"] * 5)
    page = visit(page_of(run), **screen)
    expect(page.locator("#example .rl-text")).to_have_text("Fit as a bathwater")
    expect(page.locator("#example .rl-token")).to_have_text("bath")
    expect(page.locator("#example")).to_contain_text("Only the answer’s first token is read")
    page.get_by_role("cell", name="Piece of").click()
    expect(page.locator("#example")).not_to_contain_text("first token is read")


def test_the_address_holds_the_view_for_back_and_for_others(visit, six):
    def seen(page):
        controls = ("#score", "#threshold", "#search", "#filter")
        texts = ("#kept", "#threshold-value", "#list", "#example")
        return [*map(page.input_value, controls), *map(page.inner_text, texts)]

    content = page_of(with_detections(six, *[(at, None, at / 10, at >= 4) for at in range(6)]))
    page = visit(content)
    untouched = seen(page)
    page.select_option("#score", "detector")
    page.locator("#threshold").press("End")
    page.select_option("#filter", label="Confidently wrong")
    page.fill("#search", "k")
    page.get_by_role("cell", name="Kick the").click()
    changed, state = seen(page), "#" + page.url.partition("#")[2]
    assert column(page, 2) == ["Break a", "Kick the"]
    page.get_by_role("link", name="Settings").click()
    page.wait_for_url(lambda url: url.endswith(state))
    visit(b"<title>elsewhere</title>").go_back()
    assert seen(page) == changed
    assert seen(visit(content, state)) == changed
    page.evaluate("location.hash = 'score=none&stop=99&filter=x&sort=x&page=9&example=77&token=at'")
    expect(page.locator("#filter")).to_have_value("all")
    assert seen(page) == untouched


def test_a_number_reads_the_same_wherever_it_stands(visit):
    # Exact ties, which JavaScript rounds up and Python to even; and a number that rounds twice.
    run = synthetic_run(16, 3)
    run = with_columns(run, "predictions", correct=[False] + [True] * 15)
    run = with_columns(run, "layers", cross_entropy=[0.125] * 4 + [1.0] * 60)
    run = with_detections(run, *[(at, None, 0.12349, False) for at in range(16)])
    page = visit(page_of(run))
    page.locator("#threshold").press("Home")
    expect(page.locator("#kept")).to_contain_text(f"With no threshold, {1 / 16:.1%} are wrong")
    assert column(page, 5)[0] == page.inner_text("#threshold-value") == f"{0.125:.2f}"
    expect(page.locator(".rl-nats")).to_have_text(["0.12"] * 4)
    expect(page.locator("#example")).to_contain_text("cross-entropy 0.12 nats")
    page.select_option("#score", "detector")
    assert {column(page, 5)[0], column(page, 6)[0], page.inner_text("#threshold-value")} == {
        "12.3%"
    }


def test_a_long_token_is_read_without_a_mouse(visit, six):
    page = visit(page_of(with_columns(six, "layers", top_token=["W" * 40] * 24)), **PHONE)
    expect(page.locator(".rl-rank").last).to_have_text("rank 1")
    whole = "words => words.every((word) => word.scrollWidth <= word.clientWidth)"
    assert page.locator(".rl-word").evaluate_all(whole)
    assert_readable(page)


def test_slider_counts_the_kept_and_the_wrong_among_them(visit, six):
    page = visit(page_of(six))
    page.select_option("#filter", label="Confidently wrong")
    page.locator("#threshold").press("Home")
    for kept, wrong in enumerate([0, 1, 1, 1, 2, 3], 1):
        expect(page.locator("#kept b")).to_have_text(
            [f"{kept} of 6 kept", f"{wrong} of them wrong"]
        )
        assert len(column(page, 1)) == wrong
        page.keyboard.press("ArrowRight")


def test_detector_gives_probability_flag_filter_and_slider(visit, six):
    run = with_detections(six, *[(index, None, index / 10, index >= 4) for index in range(6)])
    page = visit(page_of(run))
    page.select_option("#filter", label="Flagged by the detector")
    assert column(page, 6) == ["⚑ 40.0%", "⚑ 50.0%"]
    expect(page.locator("#example")).to_contain_text("40.0% probability of error, flagged")
    page.select_option("#score", label="probability of error, by the detector")
    expect(page.locator("#threshold-value")).to_have_text("30.0%")  # its threshold


def test_each_token_of_a_long_answer_has_its_layers(visit):
    run = synthetic_run(8, 81, max_tokens=5)
    finals = defaultdict(list)
    for row in run.rows.tokens.to_pylist():
        finals[row["example_id"]].append(row["cross_entropy"])
    longest = max(finals, key=lambda example: len(finals[example]))
    page = visit(page_of(run))
    page.locator("#list tbody tr").nth(longest).click()
    page.locator("#example .rl-token").last.hover()
    expect(page.locator(".rl-layer")).to_have_count(82)
    expect(page.locator(".rl-nats").last).to_have_text(f"{finals[longest][-1]:.2f}")


def test_a_sample_is_stated_and_the_slider_still_counts_everything(visit, monkeypatch):
    monkeypatch.setattr(examples, "MAX_EXAMPLES", 40)
    run = synthetic_run(1500, 3)
    rows = run.rows.predictions.to_pylist()
    wrong = sorted((row["cross_entropy"], row["example_id"]) for row in rows if not row["correct"])
    page = visit(page_of(run))
    expect(page.locator("#sample")).to_contain_text("40 of the 1,500 examples")
    page.click("#next")
    expect(page.locator("#count")).to_have_text("16–30 of 40")
    page.locator("#threshold").press("End")
    expected = ["1,500 of 1,500 kept", f"{len(wrong):,} of them wrong"]
    expect(page.locator("#kept b")).to_have_text(expected)
    page.select_option("#filter", label="Confidently wrong")
    assert column(page, 1)[:2] == [str(example) for _, example in wrong[:2]]


def test_long_prompts_shrink_the_sample_before_any_is_cut(monkeypatch):
    monkeypatch.setattr(examples, "MAX_BYTES", 50_000)
    for length, fewest, most in ((1000, 5, 8), (100_000, 1, 1)):
        run = with_columns(synthetic_run(30, 3), "predictions", prompt=["<" * length] * 30)
        listing = examples.list_examples(run, analyse(run))
        assert len(listing.data.encode()) <= 50_000
        assert fewest <= len(listing.sample.indices) <= most
        assert ("characters left out" in listing.data) == (length > 50_000)


def test_awkward_text_stays_text(visit):
    everything = " ".join(AWKWARD)
    run = synthetic_run(len(AWKWARD), 3, skipped=1)
    run = with_columns(run, "predictions", prompt=AWKWARD, emitted=AWKWARD, expected=AWKWARD)
    run = with_columns(run, "predictions", correct=[True] * len(AWKWARD))
    run = with_columns(run, "layers", top_token=[text for text in AWKWARD for _ in range(4)])
    run = with_columns(run, "skipped", prompt=[everything], reason=[everything])
    run = with_info(
        run,
        dataset=AWKWARD[1],
        command=everything,
        settings=run.info.settings | {"template": everything},
    )
    page = visit(page_of(run))
    assert column(page, 2) == column(page, 4) == list(map(as_shown, AWKWARD))
    for index, text in enumerate(AWKWARD):
        page.locator("#list tbody tr").nth(index).dispatch_event("click")
        assert page.locator(".rl-layer .rl-word").first.text_content() == as_shown(text)
    assert page.locator(".command").text_content() == as_shown(everything)
    assert as_shown(everything) in page.locator("#skipped").text_content()
    assert page.title() == f"model on {AWKWARD[1]} · reslens"
    assert page.locator("script").count() == 1
    assert page.locator("img:not(figure img)").count() == 0
    assert page.evaluate("window.ran") is None


def test_an_incomplete_run_says_so(visit, six):
    page = visit(page_of(with_info(six, status="interrupted")))
    expect(page.locator(".warning:visible")).to_contain_text("not complete")
    expect(page.locator("#list tbody tr")).to_have_count(6)
