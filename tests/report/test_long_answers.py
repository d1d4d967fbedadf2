"""The page of a run with sentences, as a reader who checks answers against their contexts."""

import json

import numpy as np
import pytest
from playwright.sync_api import expect

from reslens.tasks.analysis.analyse import analyse
from reslens.tasks.report.figures.signal_figures import sentence_roc
from reslens.tasks.report.pages import sentence_listing
from reslens.tasks.report.report_files import run_report
from tests.report.runs import (
    AWKWARD,
    PHONE,
    SCREENS,
    as_shown,
    assert_readable,
    hits,
    page_of,
    with_columns,
    with_detections,
    with_detector,
)
from tests.synthetic_context import synthetic_context_run

FILLER = "😀 filler.\n" * 300  # each emoji is two units in a script, and one code point


@pytest.fixture(scope="module")
def marked():
    """Its contexts are far longer than their boxes."""
    run = synthetic_context_run(60, error_rate=0.3)
    contexts = [FILLER + text for text in run.rows.predictions["context"].to_pylist()]
    run = with_columns(run, "predictions", context=contexts)
    for name in ("evidence_start_char", "evidence_end_char"):
        shifted = run.rows.sentences[name].to_numpy() + len(FILLER)
        run = with_columns(run, "sentences", **{name: shifted})
    analysis = analyse(run)
    return run, analysis, run_report(run, analysis)


def listed(page):
    return page.locator(".long-answer").evaluate_all("cards => cards.map(c => +c.dataset.id)")


def sentences_of(run, example_id):
    return [row for row in run.rows.sentences.to_pylist() if row["example_id"] == example_id]


def first_with_two_sentences(page, run):
    example_id = next(one for one in listed(page) if len(sentences_of(run, one)) > 1)
    return page.locator(f".long-answer[data-id='{example_id}']"), sentences_of(run, example_id)


def test_it_opens_on_the_likeliest_answers_each_beside_its_whole_context(visit, marked):
    run, analysis, files = marked
    page = visit(files["report.html"])
    probability = analysis.examples.scores[analysis.sentences.summary.classifier]
    assert listed(page) == np.argsort(-probability)[:5].tolist()
    expect(page.locator("#reader")).to_contain_text("model only read them")
    card, row = (
        page.locator(".long-answer").first,
        run.rows.predictions.to_pylist()[listed(page)[0]],
    )
    expect(card.locator(".sentence").first).to_be_in_viewport()
    assert card.locator(".answer-text").text_content() == row["emitted"]
    assert card.locator(".context").text_content() == row["context"]
    answer, context = (card.locator(part).bounding_box() for part in (".answer-text", ".context"))
    assert context["x"] >= answer["x"] + answer["width"]
    marks = [row["emitted"][start:end] for start, end in json.loads(row["spans"])]
    assert card.locator(".marked").all_text_contents() == marks != []
    expect(card.locator(".own-columns")).to_contain_text(json.loads(row["extra"])["writer"])


def test_sentences_take_the_shade_that_the_key_gives_their_probability(visit, marked):
    _, analysis, files = marked
    page = visit(files["report.html"])
    detections = analysis.sentences.results.detections.to_pylist()
    keys = [key.get_attribute("style") for key in page.locator("#answers-legend span").all()]
    expected = [
        keys[np.searchsorted([0.2, 0.5, 0.8], row["error_probability"])]
        for example_id in listed(page)
        for row in detections
        if row["example_id"] == example_id
    ]
    assert [one.get_attribute("style") for one in page.locator(".sentence").all()] == expected
    assert len(set(expected)) > 1


def test_the_keyboard_lights_evidence_and_the_address_keeps_it(visit, marked):
    run, _, files = marked
    page = visit(files["report.html"], "#search=source")
    card, sentences = first_with_two_sentences(page, run)
    card.locator(".sentence").first.focus()
    page.keyboard.press("ArrowRight")
    for _ in range(2):
        assert card.locator(".evidence").text_content() == sentences[1]["evidence"]
        expect(card.locator(".evidence")).to_be_in_viewport()
        expect(page.locator("#search")).to_have_value("source")
        page.reload()
    page.keyboard.press("Escape")
    expect(card.locator(".evidence")).to_have_count(0)
    assert page.url.endswith("#search=source")


def test_an_answer_s_most_doubtful_sentence_is_one_click_away(visit, marked):
    run, analysis, files = marked
    page = visit(files["report.html"])
    card, sentences = first_with_two_sentences(page, run)
    detections = analysis.sentences.results.detections.to_pylist()
    own = [row for row in detections if row["example_id"] == sentences[0]["example_id"]]
    worst = max(own, key=lambda row: row["error_probability"])
    name = f"sentence {worst['sentence'] + 1}, {worst['error_probability']:.1%}"
    card.get_by_role("button", name=name).click()
    expect(card.locator("[aria-current=true]")).to_have_text(sentences[worst["sentence"]]["text"])


@SCREENS
def test_a_hit_far_down_a_context_is_scrolled_into_its_box(visit, marked, screen):
    run, _, files = marked
    word = run.rows.predictions["context"][0].as_py().split()[-1].strip(".")
    page = visit(files["report.html"], **screen)
    page.fill("#answers-find", word)
    assert {hit.lower() for hit in hits(page)} == {word.lower()}
    assert page.evaluate(
        """() => [...CSS.highlights.get("hit")].some((range) => {
          const context = range.startContainer.parentElement.closest(".context");
          const [box, hit] = [context?.getBoundingClientRect(), range.getBoundingClientRect()];
          return box && box.top <= hit.top && hit.bottom <= box.bottom;
        })"""
    )


def test_answers_are_filtered_searched_ranked_and_paged(visit, marked):
    _, analysis, files = marked
    page = visit(files["report.html"])
    page.locator("#answers-next").hover()
    for _ in range(2):
        page.mouse.down()
        page.mouse.up()
    page.click("#answers-more")
    expect(page.locator("#answers-count")).to_have_text("16–20 of 60")
    expect(page.locator("#answers-count")).to_be_in_viewport()
    page.select_option("#answers-show", "wrong")
    page.select_option("#answers-rank", "cross_entropy")
    page.select_option("#answers-first", "lowest")
    page.fill("#answers-find", "writer 1")
    rising = np.argsort(analysis.examples.final_score).tolist()
    wanted = [one for one in rising if one % 3 == 1 and analysis.examples.wrong[one]][:5]
    page.get_by_role("link", name="Figures").click()
    page.reload()
    assert listed(page) == wanted


def test_on_a_phone_evidence_is_a_tap_away_with_a_way_back(visit, marked):
    run, _, files = marked
    page = visit(files["report.html"], **PHONE)
    assert_readable(page)
    card, sentences = first_with_two_sentences(page, run)
    sentence = card.locator(".sentence").nth(1)
    sentence.evaluate("element => element.scrollIntoView({block: 'end'})")
    sentence.tap()
    expect(card.locator(".closest")).to_contain_text(sentences[1]["evidence"])
    expect(card.locator(".closest")).to_be_in_viewport()
    card.get_by_text("Show in the context").tap()
    expect(card.locator(".evidence")).to_be_in_viewport()
    card.get_by_text("Back to the sentence").tap()
    expect(sentence).to_be_in_viewport()


def test_verdicts_and_figures_claim_nothing_of_layers_that_were_left_out(visit, marked):
    _, analysis, files = marked
    page = visit(files["report.html"])
    by_sentence = analysis.sentences.summary.verdicts["control+attention"]
    expect(page.locator(".sentence-verdict")).to_have_text([by_sentence.text])
    expect(page.locator("#attention-verdict")).to_have_text(analysis.summary.attention.text)
    (axes,) = sentence_roc(analysis.sentences, analysis.n_layers).axes
    areas = {line.get_label(): np.trapezoid(*line.get_data()[::-1]) for line in axes.lines}
    (area,) = [area for name, area in areas.items() if name.startswith("Control with attention")]
    assert area == pytest.approx(by_sentence.auc_with, abs=1e-3)
    assert "sentence_roc.pdf" in files and "cross_entropy_by_layer.png" not in files
    expect(page.locator("#method")).to_contain_text("at the final layer alone")
    expect(page.locator(".rl-settling")).to_contain_text("at the final layer")
    expect(page.locator(".rl-layer, .rl-chart")).to_have_count(0)


@SCREENS
def test_the_tables_describe_the_control_as_the_verdict_does(visit, marked, screen):
    page = visit(marked[2]["report.html"], **screen)
    page.get_by_text("Every signal, by sentence").click()
    reads = "word overlap, the final layer with and without the context, and the tokens"
    described = page.locator("td:has(code:text-is('control')) small:visible")
    expect(described).to_have_text([f"a classifier on {reads}"] * 2)
    expect(page.locator(".sentence-verdict")).to_contain_text(reads)


@SCREENS
def test_a_search_does_not_join_words(visit, screen):
    contexts = ["Cats and dogs.", "Mind the sand.", "Boats\nand ships.", "It is Andean."]
    run = with_columns(synthetic_context_run(4, labels=None), "predictions", context=contexts)
    page = visit(page_of(run), **screen)
    page.fill("#answers-find", "sand")
    assert (listed(page), hits(page)) == ([1], ["sand"])


@pytest.mark.parametrize("context", [True, False])
def test_without_labels_one_signal_ranks_and_the_page_says_so(visit, context):
    run = synthetic_context_run(8, labels=None, context=context, lens_layers="all")
    page = visit(page_of(run))
    signal = "negative_context_gain" if context else "cross_entropy"
    assert listed(page) == np.argsort(-analyse(run).examples.scores[signal])[:5].tolist()
    expect(page.locator("#unfitted")).to_contain_text("no labels and no detector")
    expect(page.locator("#answers-legend")).to_contain_text("highest 5%")
    expect(page.locator(".context")).to_have_count(5 if context else 0)
    expect(page.locator(".marked")).to_have_count(0)
    expect(page.locator(".rl-layer")).to_have_count(3)


def test_a_detector_ranks_and_flags_the_answers(visit):
    run = synthetic_context_run(8, labels=None)
    run = with_detections(run, *[(index, None, index / 10, index > 5) for index in range(8)])
    page = visit(page_of(with_detector(run, max_error=None, caveats=["another model"])))
    assert listed(page) == [7, 6, 5, 4, 3]
    expect(page.locator("#flags .warning:visible")).to_have_text("Another model.")
    page.select_option("#answers-show", "flagged")
    assert listed(page) == [7, 6]


def test_awkward_text_stays_text_and_marks_keep_their_place(visit):
    text = " ".join(AWKWARD[::-1])
    start, end = text.index("[bold]"), text.index("[bold]") + len("[bold]")
    run = synthetic_context_run(1, max_sentences=1)
    texts = {name: [text] for name in ("prompt", "emitted", "context", "group_id")}
    marks = {"extra": [json.dumps({AWKWARD[1]: text})], "spans": [json.dumps([[start, end]])]}
    run = with_columns(run, "predictions", **texts, **marks)
    evidence = {"evidence_start_char": [start], "evidence_end_char": [end]}
    page = visit(page_of(with_columns(run, "sentences", end_char=[len(text)], **evidence)))
    page.locator(".sentence").click()
    for part in (".question", ".answer-text", ".context", ".own-columns bdi >> nth=0"):
        assert page.locator(part).text_content() == as_shown(text)
    expect(page.locator(".long-answer :is(.marked, .evidence)")).to_have_text(["[bold]"] * 2)
    assert page.locator("script").count() == 1
    assert page.locator("img:not(figure img)").count() == 0


def test_a_full_page_keeps_the_likeliest_answers_whole(monkeypatch, marked):
    run, analysis, _ = marked
    monkeypatch.setattr(sentence_listing, "MAX_BYTES", 30_000)
    listing = sentence_listing.list_long_answers(run, analysis, analysis.sentences)
    data = json.loads(listing.data)
    ranked = np.argsort(-analysis.examples.scores[analysis.sentences.summary.classifier])
    assert 20_000 < len(listing.data.encode()) < 31_000
    assert [answer["id"] for answer in data["answers"]] == ranked[: listing.n_listed].tolist()
    for answer in data["answers"]:
        context = run.rows.predictions["context"][answer["id"]].as_py()
        assert "".join(data["contexts"][answer["context"]]) == context


def test_a_context_past_the_limit_says_how_much_is_left_out(monkeypatch, marked):
    run, analysis, _ = marked
    monkeypatch.setattr(sentence_listing, "MAX_CONTEXT_CHARACTERS", 100)
    listing = sentence_listing.list_long_answers(run, analysis, analysis.sentences)
    n_left_out = len(run.rows.predictions["context"][0].as_py()) - 100
    assert f"no room for the last {n_left_out:,} characters" in listing.data


def test_with_labels_of_whole_answers_the_sentences_are_shaded_with_a_caveat(visit):
    page = visit(page_of(synthetic_context_run(80, labels="answers")))
    expect(page.locator("#answers-legend")).to_contain_text("probability of error")
    expect(page.locator("#long-answers")).to_contain_text("learnt from the labels of whole answers")
    expect(page.locator("#reader")).not_to_contain_text("AUC")
