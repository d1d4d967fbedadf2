import math
import subprocess
import sys

from playwright.sync_api import expect

from reslens.tasks.report.pages import generation_page as generation_module
from reslens.tasks.report.pages.generation_page import (
    generation_fragment,
    generation_page,
    shaded_texts,
)
from tests.report.runs import (
    AWKWARD,
    PHONE,
    as_shown,
    generation,
    with_columns,
    with_detections,
    with_detector,
)
from tests.synthetic import synthetic_run


def story():
    run = generation([" upon", " a", " time"], nats=[0.1, math.log(4), 5.0])
    weighed = [{"token": " a", "probability": 0.25}, {"token": "\n", "probability": 0.125}]
    return with_columns(run, "tokens", alternatives=[[], weighed, []])


def notebook(*runs):
    return ("<meta charset=utf-8>" + "".join(map(generation_fragment, runs))).encode()


def test_pointing_at_a_token_shows_its_layers_and_alternatives(visit):
    page = visit(generation_page(story(), {}))
    expect(page.locator(".rl-text")).to_have_text("Once upon a time")
    page.locator(".rl-token").nth(1).hover()
    expect(page.locator(".rl-panel")).to_contain_text("probability 25.0%")
    expect(page.locator(".rl-nats")).to_have_text(["5.55", "4.16", "2.77", "1.39"])
    expect(page.locator(".rl-weighed .rl-word")).to_have_text(["␣a", "↵"])
    expect(page.locator(".rl-weighed small")).to_have_text(["25.0%", "12.5%"])


def test_the_keyboard_reaches_every_token(visit):
    page = visit(generation_page(story(), {}))
    steps = [("Tab", "upon"), ("ArrowRight", "a"), ("End", "time"), ("ArrowRight", "time")]
    for key, token in [*steps, ("ArrowLeft", "a")]:
        page.keyboard.press(key)
        expect(page.locator(":focus")).to_have_text(token)
        expect(page.locator(".rl-chip")).to_have_text(f"␣{token}")


def test_a_click_pins_a_token_until_escape(visit):
    page = visit(generation_page(story(), {}))
    tokens, chip = page.locator(".rl-token"), page.locator(".rl-chip")
    tokens.nth(1).click()
    tokens.nth(2).hover()
    expect(chip).to_have_text("␣a")
    page.keyboard.press("Escape")
    tokens.nth(0).hover()
    expect(chip).to_have_text("␣upon")


def test_a_key_with_alt_is_left_to_the_browser(visit):
    page = visit(generation_page(story(), {}))
    page.locator(".rl-token").nth(1).focus()
    let_through = """(token, altKey) => token.dispatchEvent(
      new KeyboardEvent("keydown", { key: "ArrowLeft", altKey, cancelable: true }))"""
    assert page.locator(":focus").evaluate(let_through, True)
    expect(page.locator(".rl-chip")).to_have_text("␣a")
    assert not page.locator(":focus").evaluate(let_through, False)


def test_back_returns_to_the_same_text_and_token(visit):
    page = visit(generation_page(synthetic_run(3, 3, kind="generate", max_tokens=3), {}))
    page.select_option(".rl-chooser", index=2)
    page.locator(".rl-token:visible").last.click()
    shown = page.inner_text(".rl-reader")
    visit(b"<title>elsewhere</title>").go_back()
    assert page.inner_text(".rl-reader") == shown
    assert page.locator(".rl-chooser").evaluate("(menu) => menu.selectedIndex") == 2
    assert page.url.endswith("&token=2")


def test_shades_outlast_forced_colours_and_printing(visit):
    page = visit(generation_page(story(), {}))
    shaded = page.locator(".rl-token, .rl-layer, .rl-legend span, .rl-weighed i")
    style = "(nodes, name) => nodes.map((node) => getComputedStyle(node)[name])"
    usual = shaded.evaluate_all(style, "backgroundColor")
    page.emulate_media(forced_colors="active")
    assert shaded.evaluate_all(style, "backgroundColor") == usual
    page.emulate_media(media="print")
    assert set(shaded.evaluate_all(style, "printColorAdjust")) == {"exact"}


def test_tokens_of_one_character_are_shown_as_one(visit):
    run = generation(["", "東", "京", "", "", " 🙂", ""], nats=[1, 2, 0.5, 0.1, 0.2, 0.3, 1])
    page = visit(generation_page(with_columns(run, "layers", top_token=["\ufffd"] * 28), {}))
    assert page.locator(".rl-token").all_text_contents() == ["東", "京", " 🙂", "⟨part⟩"]
    expect(page.locator(".rl-panel")).to_contain_text("3.00 nats, over 2 tokens")
    assert "\ufffd" not in page.content()


def test_awkward_text_stays_text_on_the_page_and_in_a_notebook(visit):
    run = generation(AWKWARD, prompt="".join(AWKWARD))
    for content in (generation_page(run, {}), notebook(run)):
        page = visit(content)
        assert page.locator(".rl-prompt").text_content() == as_shown("".join(AWKWARD))
        assert page.locator(".rl-token").all_text_contents() == list(map(as_shown, AWKWARD))
        for index, text in enumerate(AWKWARD):
            page.locator(".rl-token").nth(index).focus()
            assert page.locator(".rl-chip").text_content() == as_shown(text)
        assert page.evaluate("window.ran") is None


def test_the_flags_that_a_stored_generation_has_are_not_shown():
    run = with_detections(story(), (0, 0, 0.1, False), (0, 1, 0.2, False), (0, 2, 0.9, True))
    flagged = with_detector(run, threshold=0.25, max_error=0.1)
    assert shaded_texts(flagged) == shaded_texts(story())


def test_the_least_certain_tokens_are_named_and_one_click_away(visit):
    page = visit(generation_page(story(), {}))
    buttons = page.locator(".rl-least-certain button")
    expect(buttons).to_have_text(["“time” 0.7%", "“a” 25.0%", "“upon” 90.5%"])
    buttons.first.click()
    expect(page.locator(".rl-chip")).to_have_text("␣time")
    assert page.url.endswith("#token=2")


def test_escape_lets_go_of_a_token_that_the_address_pinned(visit):
    page = visit(generation_page(story(), {}), "#token=1")
    page.reload()
    page.keyboard.press("Escape")
    page.locator(".rl-token").last.hover()
    expect(page.locator(".rl-chip")).to_have_text("␣time")
    assert "token" not in page.url.partition("#")[2]


def test_on_a_phone_a_long_prompt_opens_and_a_tapped_token_has_a_way_back(visit):
    prompt = " ".join(f"w{index}" for index in range(700))
    page = visit(generation_page(generation([" word"] * 100, prompt=prompt), {}), **PHONE)
    page.locator(".rl-least-certain").evaluate("names => names.scrollIntoView({block: 'end'})")
    expect(page.locator(".rl-token").first).to_be_in_viewport()
    page.locator(".rl-unfold").tap()
    assert page.locator(".rl-prompt").text_content() == prompt
    token = page.locator(".rl-token").nth(50)
    token.scroll_into_view_if_needed()
    token.evaluate("token => token.scrollIntoView({block: 'end'})")
    token.tap()
    expect(page.locator(".rl-chip")).to_be_in_viewport()
    page.get_by_text("Back to the text").tap()
    expect(token).to_be_in_viewport()


def test_many_prompts_get_a_stated_sample_and_a_chooser(visit):
    run = synthetic_run(2000, 3, kind="generate", max_tokens=3)
    page = visit(generation_page(run, {}))
    expect(page.locator(".rl-sample")).to_contain_text("200 of the 2,000 texts")
    expect(page.locator(".rl-prompt:visible")).to_have_text("Prompt number 0 ends in")
    page.select_option(".rl-chooser", index=150)
    example = int(page.locator(".rl-entry:visible").get_attribute("data-example"))
    (row,) = run.rows.predictions.slice(example, 1).to_pylist()
    assert page.locator(".rl-text:visible").text_content() == row["prompt"] + row["emitted"]
    first = run.rows.tokens["cross_entropy"][3 * example].as_py()
    expect(page.locator(".rl-nats").last).to_have_text(f"{first:.2f}")


def test_a_text_that_is_cut_says_so(monkeypatch):
    monkeypatch.setattr(generation_module, "MAX_CELLS", 40)
    assert "first 10 of 30 tokens" in shaded_texts(generation([" a"] * 30))


def test_texts_shrink_to_their_byte_limit():
    html = shaded_texts(synthetic_run(3, 3, kind="generate", max_tokens=200), max_bytes=20_000)
    assert len(html.encode()) <= 20_000
    assert "1 of the 3 texts" in html and "of 200 tokens" in html


def test_fragments_in_one_notebook_do_not_clash(visit):
    page = visit(notebook(story(), story(), generation([" other"])))
    page.locator(".rl-reader").nth(1).locator(".rl-token").last.hover()
    expect(page.locator(".rl-chip")).to_have_text(["␣upon", "␣time", "␣other"])
    page.locator(".rl-token").last.click()
    assert "#" not in page.url


def test_a_fragment_without_scripts_keeps_text_shades_and_numbers(visit):
    page = visit(notebook(story()), java_script_enabled=False)
    tokens = page.locator(".rl-token").all()
    assert page.locator(".rl-text").inner_text() == "Once upon a time"
    assert tokens[1].get_attribute("title") == "25.0%, 1.39 nats"
    assert len({token.get_attribute("style") for token in tokens}) == 3


def test_notebook_display_does_not_import_matplotlib():
    code = f"import sys, {generation_module.__name__}; sys.exit('matplotlib' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
