"""The page of a run whose answers a detector has checked, on a desktop and on a phone."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from playwright.sync_api import expect

from reslens.storage.records import SENTENCE_DETECTIONS, SENTENCE_SCORES, SentenceResults
from tests.report.runs import (
    AWKWARD,
    SCREENS,
    as_shown,
    assert_readable,
    page_of,
    with_columns,
    with_detections,
    with_detector,
)
from tests.report.test_long_answers import listed
from tests.synthetic_context import synthetic_context_run

HOSTILE = " ".join(AWKWARD)


@pytest.fixture(scope="module")
def checked():
    """Its sentences' rows, and its page. An answer's probability is not its worst sentence's."""
    run = synthetic_context_run(16, max_sentences=9, error_rate=0.1, entailment_signal=1)
    rng, n = np.random.default_rng(0), len(run.rows.sentences)
    probability = rng.random(n) ** 4
    texts = run.rows.sentences["text"].to_pylist()
    texts[probability.argmax()] = HOSTILE
    run = with_columns(run, "sentences", text=texts, claim=texts, contradiction=rng.random(n))
    run = with_columns(run, "predictions", thinking=[None] * 15 + ["Hm."])
    rows = run.rows.sentences.append_column("p", pa.array(probability)).to_pylist()
    return sorted(rows, key=lambda row: -row["p"]), page_of(with_checks(run, probability))


def with_checks(run, probability):
    """By a detector that gives its sentences these probabilities, and flags those over 0.6."""
    keys = run.rows.sentences.select(["example_id", "sentence"]).columns
    results = SentenceResults(
        scores=pa.table([*keys, ["detector"] * len(keys[0]), probability], schema=SENTENCE_SCORES),
        detections=pa.table([*keys, probability, probability > 0.6], schema=SENTENCE_DETECTIONS),
    )
    flagged = set(keys[0].filter(probability > 0.6).to_pylist())
    answers = range(len(run.rows.predictions))
    run = with_detections(run, *[(one, None, one / 20, one in flagged) for one in answers])
    return with_detector(replace(run, sentence_results=results), threshold=0.6)


def answers_with(rows, condition):
    return {row["example_id"] for row in rows if condition(row)}


def is_uncovered(locator):
    """Whether each of its lines is in the window, with nothing over it."""
    return locator.evaluate(
        """element => [...element.getClientRects()].every(({ left, right, top, bottom }) =>
          element.contains(document.elementFromPoint((left + right) / 2, (top + bottom) / 2)))"""
    )


def press(locator, screen):
    """Where it stands, without the scrolling that Playwright would add."""
    box = locator.evaluate("element => element.getClientRects()[0].toJSON()")
    point = (box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    (locator.page.touchscreen.tap if screen else locator.page.mouse.click)(*point)


@SCREENS
def test_it_opens_on_the_flags_and_the_worst_sentences_with_statistics_folded(
    visit, checked, screen
):
    rows, content = checked
    page = visit(content, **screen)
    flagged = answers_with(rows, lambda row: row["p"] > 0.6)
    wrong = answers_with(rows, lambda row: not row["correct"])
    expect(page.locator(".headline")).to_have_text(f"{len(flagged)} of 16 answers flagged.")
    tally = f"{len(flagged & wrong)} caught and {len(wrong - flagged)} missed"
    expect(page.locator("#flags")).to_contain_text(f"{len(wrong)} wrong answers, {tally}")
    worst = [row for row in rows[:10] if row["p"] > 0.6]
    shown = [text for row in worst for text in (as_shown(row["text"]), row["evidence"])]
    assert page.locator(".worst p").all_text_contents() == shown
    statuses = ["contradicted" if row["contradiction"] > 0.5 else "unsupported" for row in worst]
    expect(page.locator(".worst .status")).to_have_text(statuses)
    expect(page.locator(".worst p").first).to_be_in_viewport()
    expect(page.locator("#finding")).to_be_hidden()
    assert_readable(page)

    page.get_by_text("Research statistics").click()
    expect(page.locator("#finding")).to_be_visible()
    assert_readable(page)


@pytest.mark.parametrize(
    ("probability", "opening"),
    [
        ([0.1, 0.2, 0.3], ["0 of 3 answers flagged.", "Sentences: 3 supported."]),
        ([0.1, 0.7, 0.3], ["1 of 3 answers flagged.", "Sentences: 2 supported and 1 unsupported."]),
        (
            [0.7, 0.8, 0.9],
            ["3 of 3 answers flagged.", "Sentences: 1 contradicted and 2 unsupported."],
        ),
    ],
)
def test_the_opening_follows_none_some_and_all_unsupported(visit, probability, opening):
    run = synthetic_context_run(3, max_sentences=1, labels=None, entailment_signal=1)
    texts = run.rows.sentences["text"].to_pylist()
    run = with_columns(run, "sentences", claim=texts, contradiction=[0.9, 0.1, 0.1])
    page = visit(page_of(with_checks(run, np.array(probability))))
    expect(page.locator("header + #flags > p:not(.aside)")).to_have_text(opening)
    unsupported = [text for text, value in zip(texts, probability, strict=True) if value > 0.6]
    expect(page.locator(".worst div:nth-child(2) p")).to_have_text(unsupported[::-1])


@SCREENS
def test_a_link_to_a_sentence_shows_it_with_its_status(visit, checked, screen):
    rows, content = checked
    last = max(rows, key=lambda row: row["sentence"])
    page = visit(content, f"#answer={last['example_id']}&sentence={last['sentence']}", **screen)
    chosen = page.locator(".sentence[aria-current=true]")
    assert chosen.text_content() == last["text"] and is_uncovered(chosen)
    for _ in range(2):  # the second time, the address does not change
        page.locator(".worst a").nth(1).click()
        expect(chosen).to_have_text(rows[1]["text"])
        assert is_uncovered(chosen)
    status = page.locator(".worst .status").nth(1).text_content()
    expect(page.locator(".sentence-details .status")).to_have_text(status)
    expect(chosen).to_have_attribute("data-status", status)


@SCREENS
def test_the_details_leave_a_low_sentence_in_view_and_can_be_closed(visit, checked, screen):
    rows, content = checked
    longest = max(rows, key=lambda row: row["sentence"])["example_id"]
    page = visit(content, f"#find=%23{longest}", **screen)
    for sentence in (page.locator(".sentence").first, page.locator(".sentence").nth(4)):
        sentence.evaluate("element => element.scrollIntoView({block: 'end'})")
        press(sentence, screen)
        expect(sentence).to_have_attribute("aria-current", "true")
        assert is_uncovered(sentence)
        press(page.get_by_role("button", name="Close the details"), screen)
        expect(page.locator(".sentence-details")).to_be_empty()


@SCREENS
def test_the_way_back_leads_to_the_sentence_that_is_chosen_by_then(visit, checked, screen):
    """On a desktop the context stands beside the answer, so nobody has to leave the sentence."""
    rows, content = checked
    longest = max(rows, key=lambda row: row["sentence"])["example_id"]
    page = visit(content, f"#find=%23{longest}", **screen)
    first, other = page.locator(".sentence").first, page.locator(".sentence").nth(3)
    first.evaluate("element => element.scrollIntoView({block: 'end'})")
    press(first, screen)
    if screen:
        press(page.get_by_text("Show in the context"), screen)
        other.tap()
        page.get_by_text("Back to the sentence").tap()
    else:
        other.click()
        expect(page.locator(".context .evidence")).to_be_in_viewport()
        expect(page.get_by_text("Back to the sentence")).to_be_hidden()
    assert is_uncovered(other)
    expect(other).to_be_focused()
    expect(other).to_have_attribute("aria-current", "true")


@SCREENS
def test_the_list_orders_by_sentence_and_finds_misses_and_false_alarms(visit, checked, screen):
    rows, content = checked
    page = visit(content, **screen)
    page.select_option("#answers-first", "sentence")
    in_order = list(dict.fromkeys(row["example_id"] for row in rows))
    assert listed(page) == in_order[:5]
    flagged = answers_with(rows, lambda row: row["p"] > 0.6)
    wrong = answers_with(rows, lambda row: not row["correct"])
    for show, wanted in {
        "missed": wrong - flagged,
        "falseAlarm": flagged - wrong,
        "missedSentence": answers_with(rows, lambda row: not row["correct"] and row["p"] <= 0.6),
        "falseAlarmSentence": answers_with(rows, lambda row: row["correct"] and row["p"] > 0.6),
    }.items():
        page.select_option("#answers-show", show)
        assert listed(page) == [one for one in in_order if one in wanted][:5] != []
        expect(page.locator("#answers-count")).to_contain_text(f"of {len(wanted)}")


@SCREENS
def test_the_page_says_that_it_holds_the_contexts_and_what_was_not_checked(visit, checked, screen):
    page = visit(checked[1], **screen)
    expect(page.get_by_text("answers and contexts, and the data's other columns")).to_be_visible()
    expect(page.get_by_text("Not checked")).to_have_text("Not checked, as it is a thought: Hm.")
