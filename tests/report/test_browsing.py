"""Finding one's way among a run's examples, as a colleague who was sent the page would."""

import numpy as np
import pytest
from playwright.sync_api import expect

from reslens.storage.records import CHOICES, table_of
from tests.report.runs import PHONE, SCREENS, column, page_of, with_columns, with_info, with_rows
from tests.synthetic import synthetic_run

LONG_PROMPT = " ".join(f"word{index}" for index in range(180))
INSTRUCTION = "The following are questions about grade-school science, with answers.\nQuestion: "
OPTIONS = "\nA. it melts in the sun\nB. it freezes at night\nC. none of the above at all\nAnswer:"


@pytest.fixture(scope="module")
def sixty():
    """Four pages of rows, whose heights differ."""
    prompts = [f"{index} " + "long " * (index // 15 * 8) for index in range(60)]
    run = with_columns(synthetic_run(60, 3, accuracy=0.9), "predictions", prompt=prompts)
    return run, page_of(run)


@pytest.fixture(scope="module")
def long_answer():
    """One answer of 300 tokens, of which the 281st is the least certain."""
    run = synthetic_run(1, 3, kind="generate", max_tokens=300)
    run = with_info(run, kind="score", settings=synthetic_run(0, max_tokens=300).info.settings)
    nats = np.full(300, 0.5)
    nats[280] = np.log(100)
    tokens = [f" t{index}" for index in range(300)]
    run = with_columns(run, "tokens", token=tokens, cross_entropy=nats)
    run = with_columns(run, "layers", cross_entropy=np.repeat(nats, 4))
    run = with_columns(run, "predictions", prompt=[LONG_PROMPT], emitted=["".join(tokens)])
    return page_of(run)


def multiple_choice(texts_of):
    """Twelve questions. The second choice is picked in eleven, and is the right one in four."""
    by_layer = [[3e-9, 1e-9, 0.1, 0.2], [2e-9, 2e-9, 0.3, 0.7], [1e-9, 3e-9, 0.2, 0.1]]
    rows, emitted = [], []
    for example in range(12):
        chosen = 1 if example < 11 else 0
        emitted.append(texts_of(example)[chosen])
        for place, text in enumerate(texts_of(example)):
            values = (example, place, text, -1.0, 1, place == chosen, place == example % 3)
            rows.append(dict(zip(CHOICES.names, (*values, by_layer[place]), strict=True)))
    run = with_rows(synthetic_run(12, 3), choices=table_of(CHOICES, rows))
    prompts = [f"{INSTRUCTION}{topic} is what?{OPTIONS}" for topic in "LbKdJfIhGeCa"]
    expected = [texts_of(example)[example % 3] for example in range(12)]
    return with_columns(run, "predictions", prompt=prompts, emitted=emitted, expected=expected)


def test_the_space_that_decided_a_grade_can_be_seen(visit):
    texts = {"prompt": ["a whole new ball"] * 2, "emitted": ["game", " game"]}
    run = with_columns(synthetic_run(2, 3), "predictions", expected=["game"] * 2, **texts)
    run = with_columns(run, "predictions", correct=[False, True])
    weighed = [{"token": "game", "probability": 0.5}, {"token": " game", "probability": 0.25}]
    page = visit(page_of(with_columns(run, "tokens", alternatives=[weighed] * 2)))
    expect(page.locator(".grade")).to_contain_text("The answer is “game”, and “␣game” was expected")
    expect(page.locator(".rl-weighed .rl-word")).to_have_text(["game", "␣game"])
    assert (column(page, 3), column(page, 4)) == (["✗ game", "✓ game"], ["␣game", "game"])


def test_questions_are_told_apart_and_sorted_by_what_the_list_shows(visit):
    page = visit(page_of(multiple_choice(lambda _: "ABC")))
    page.click("[data-sort=prompt]")
    assert column(page, 2) == [f"… {topic} …" for topic in "abCdefGhIJKL"]
    expect(page.locator("#favourite")).to_contain_text(
        "The answer is “B” in 11 of 12 examples (91.7%), and that is expected in 33.3%."
    )


def test_a_favourite_place_is_named_and_so_is_the_layer_where_a_choice_takes_the_lead(visit):
    page = visit(page_of(multiple_choice(lambda example: [f"{c}{example}" for c in "xyz"])))
    expect(page.locator("#favourite")).to_contain_text("picks choice number 2 in 11 of 12")
    expect(page.locator(".lead")).to_have_text("“y0” leads the other choices from layer 2 on.")
    page.locator(".lead button").click()
    marked = page.locator(".rl-layer[aria-current=true]")
    expect(marked).to_contain_text("L2")
    expect(marked).to_be_in_viewport()


def test_a_long_prompt_and_a_long_answer_are_whole(visit, long_answer):
    page = visit(long_answer)
    page.fill("#search", "word70 word71")
    expect(page.locator(".rl-prompt")).to_contain_text("word70 word71")  # a search unfolds it
    assert page.locator(".rl-prompt").text_content() == LONG_PROMPT
    expect(page.locator(".rl-token")).to_have_count(300)
    expect(page.locator("#example .rl-legend")).to_contain_text("under 1%")
    page.get_by_role("button", name="“t280” 1.0%").click()
    expect(page.locator(".rl-chip")).to_have_text("␣t280")
    expect(page.locator(".rl-chip")).to_be_in_viewport()


def test_escape_lets_go_of_a_token_after_a_reload(visit, long_answer):
    page = visit(long_answer)
    page.locator(".rl-token").nth(3).click()
    page.reload()
    expect(page.locator(".rl-chip")).to_have_text("␣t3")
    page.keyboard.press("Escape")
    page.locator(".rl-token").nth(5).hover()
    expect(page.locator(".rl-chip")).to_have_text("␣t5")


def test_the_slider_keeps_the_page_and_rows_show_what_it_keeps(visit, sixty):
    run, content = sixty
    page = visit(content, "#page=2")
    page.locator("#threshold").press("Home")
    for _ in range(3):
        page.keyboard.press("PageUp")
    expect(page.locator("#count")).to_have_text("31–45 of 60")
    n_kept = int(page.locator("#kept b").first.inner_text().split()[0])
    ranks = run.rows.predictions["cross_entropy"].to_numpy().argsort().argsort()
    assert column(page, 6) == ["yes" if rank < n_kept else "no" for rank in ranks[30:45]]
    assert set(column(page, 6)) == {"yes", "no"}
    expect(page.locator("#favourite")).to_have_count(0)


@SCREENS
def test_next_stays_under_the_pointer(visit, sixty, screen):
    page = visit(sixty[1], **screen)
    page.locator("#next").hover()
    for _ in range(3):
        page.mouse.down()
        page.mouse.up()
    expect(page.locator("#count")).to_have_text("46–60 of 60")


def test_on_a_phone_a_tapped_row_is_shown_with_a_way_back(visit, sixty):
    page = visit(sixty[1], "#page=3", **PHONE)
    row = page.locator("#list tbody tr").nth(2)
    assert row.locator("td").nth(1).bounding_box()["width"] > 300  # its prompt
    row.tap()
    expect(page.locator("#example .rl-prompt")).to_be_in_viewport()
    expect(row).not_to_be_in_viewport()
    page.get_by_text("Back to the list").tap()
    expect(row).to_be_in_viewport()


def test_on_a_phone_a_tapped_token_is_shown_with_a_way_back(visit, long_answer):
    page = visit(long_answer, **PHONE)
    token = page.locator(".rl-token").nth(2)
    token.tap()
    expect(page.locator(".rl-chip")).to_be_in_viewport()
    page.get_by_text("Back to the answer").tap()
    expect(token).to_be_in_viewport()
