import numpy as np
import pytest
from playwright.sync_api import expect

from reslens.inspection import Inspection
from reslens.tasks.lens.positions import Grid
from reslens.tasks.report.grid_cells import SHADINGS
from reslens.tasks.report.pages.inspection_page import grid_fragment, grid_page
from tests.report.runs import PHONE

LONG = "Donaudampfschifffahrtsgesellschaft" * 2
MARKUP = "</script><img src=x>'\"&"
PALE, DARK = "rgb(248, 245, 236)", "rgb(111, 29, 43)"
CHOSEN = "td[aria-selected]"


def grid_of(count):
    """Layer l after token p predicts token p + l, at 90% and with an entropy of 5 nats."""
    position, layer = np.indices((count, 13))
    texts = {token: f" w{token}" for token in range(count + 14)} | {1: LONG, 2: MARKUP}
    nats = np.stack([layer / 4, np.full(layer.shape, np.log(4))], 2)
    nats[-1, :, 0] = np.nan
    top_nats = np.broadcast_to(-np.log([0.9, 0.05, 0.01]), (count, 13, 3))
    measures = (np.full(layer.shape, 5.0), 0 * layer, (position + layer)[..., None] + [0, 1, 2])
    ranks = np.stack([layer + 1, position + 1], 2)
    named = ("/home/me/tiny", "own.safetensors", tuple(range(count)), {"w0": 0}, texts)
    return Grid(*named, np.zeros((count, 13, 1)), *measures, top_nats, nats, ranks)


def page_of(count):
    return grid_page(grid_of(count), SHADINGS["probability"], {})


def test_the_keyboard_reaches_every_cell_of_a_thousand_tokens(visit):
    page = visit(page_of(1000))
    expect(page.locator("tbody tr")).to_have_count(24)
    for _ in range(9):  # past the controls
        if not page.locator("td:focus").count():
            page.keyboard.press("Tab")
    steps = [("ArrowLeft", 999, 11), ("PageUp", 975, 11), ("Home", 975, 0), ("ArrowDown", 976, 0)]
    for key, position, layer in [*steps, ("Control+ArrowRight", 976, 0), ("End", 976, 12)]:
        page.keyboard.press(key)
        expect(page.locator(":focus")).to_have_text(f"w{position + layer}")
        expect(page.locator(".rl-panel")).to_contain_text(f"position {position}, layer {layer} ")
    expect(page.locator(".rl-panel")).to_contain_text("“␣w988” 90.0%, “␣w989” 5.0%")
    expect(page.locator(".rl-panel")).to_contain_text("“␣w977”: 5.0%, rank 13, cross-entropy 3.00")
    expect(page.locator("tfoot td").first).to_have_text("25.0%rank 977")
    page.locator(".rl-token").nth(500).click()
    expect(page.locator(CHOSEN)).to_have_text("w512")
    page.get_by_text("Earlier").click()
    expect(page.locator("tbody th").last).to_have_text("495 w495")


@pytest.mark.parametrize(
    ("tops", "tracked", "lead", "course"),
    [
        ([3] * 12 + [4], np.linspace(0.01, 0.4, 13), "only at the last layer", "40.0%."),
        ([4] * 13, [0.25] * 13, "at every layer", "25.0%."),
        (
            [4, 3, 3] + [4] * 10,
            [0.1, 0.5] + [0.2] * 11,
            "from layer 3 of 12 on",
            "20.0%, down from 50.0% at layer 1.",
        ),
    ],
)
def test_it_opens_with_the_prediction_and_a_rising_flat_or_falling_word(
    visit, tops, tracked, lead, course
):
    grid = grid_of(6)
    grid.top_ids[-1, :, 0], grid.nats[-1, :, 1] = tops, -np.log(tracked)
    finding = (
        f"After “w5” the model predicts “w4” (90.0%), which leads {lead}. "
        f"“w0” ends at rank 6, with {course}"
    )
    page = visit(grid_page(grid, SHADINGS["probability"], {}), **PHONE)
    expect(page.locator("main p:not(.kicker)").first).to_have_text(finding)
    assert str(Inspection(grid)).startswith(finding)


def test_the_address_holds_the_state(visit):
    page = visit(page_of(100))
    page.select_option("select", "entropy")
    page.locator("tbody td").nth(3).click()
    page.locator("tbody td").nth(20).hover()
    assert page.url.endswith("#shade=entropy&position=76&layer=3")
    page.goto("data:text/html,elsewhere")
    page.go_back()
    expect(page.locator("select")).to_have_value("entropy")
    expect(page.locator(CHOSEN)).to_have_text("w79")
    expect(page.locator(CHOSEN)).to_have_css("background-color", DARK)
    expect(page.get_by_text("how widely a layer spreads")).to_be_visible()
    page.evaluate("location.hash = 'shade=constructor&position=9999&layer=x'")
    expect(page.locator("select")).to_have_value("probability")
    expect(page.locator(CHOSEN)).to_have_text("w111")


def test_a_phone_shows_long_and_awkward_tokens_whole(visit):
    page = visit(page_of(5), viewport={"width": 390, "height": 2000}, has_touch=True)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    expect(page.locator(CHOSEN)).to_be_in_viewport(ratio=0.9)
    cut = "cells => cells.filter((cell) => cell.scrollWidth > cell.clientWidth).length"
    assert page.locator("tbody :is(td, th)").evaluate_all(cut) == 0
    page.locator("tbody td").nth(1).tap()
    expect(page.locator(".rl-panel")).to_contain_text(f"“{LONG}” 90.0%, “{MARKUP}” 5.0%")
    assert "/home/me" not in page.content()
    expect(page.get_by_text("through the fitted lens own.safetensors")).to_be_visible()


def test_on_a_phone_the_hint_points_to_what_is_hidden_and_the_headings_are_true(visit):
    page = visit(page_of(5), **PHONE)
    expect(page.locator("thead th").first).to_have_text("Token")
    expect(page.locator("thead th").last).to_have_text("Layer 12")
    hint = page.locator(".scroll-hint")
    expect(hint).to_have_text("← Scroll sideways for the rest")
    page.locator(".rl-sheet").evaluate("sheet => sheet.scrollLeft = 0")
    expect(hint).to_have_text("Scroll sideways for the rest →")


def test_the_least_certain_token_and_the_layer_of_the_lead_are_one_click_away(visit):
    grid = grid_of(100)
    grid.nats[40, -1, 0] = np.log(1000)
    grid.top_ids[40, 9:, 0] = grid.top_ids[40, 3, 0] = 7
    page = visit(grid_page(grid, SHADINGS["probability"], {}))
    page.get_by_role("button", name="“w41” 0.1%").click()
    expect(page.locator(CHOSEN)).to_be_in_viewport()
    expect(page.locator(".rl-settling")).to_contain_text("“␣w7”, leads from layer 9 on")
    page.get_by_role("button", name="layer 9").click()
    assert page.url.endswith("position=40&layer=9")


def test_the_panel_covers_nothing_above_the_grid(visit):
    page = visit(page_of(20), viewport={"width": 390, "height": 250})
    legend, panel = (page.locator(one).first.bounding_box() for one in (".rl-legend", ".rl-panel"))
    assert legend["y"] + legend["height"] <= panel["y"]


def test_the_panel_never_hides_the_cell_that_has_the_focus(visit):
    page = visit(page_of(100), viewport={"width": 390, "height": 600})
    page.locator(CHOSEN).focus()
    for key in ["ArrowUp"] * 22 + ["ArrowDown"] * 19:
        page.keyboard.press(key)
    cell, panel = (page.locator(one).bounding_box() for one in (CHOSEN, ".rl-panel"))
    assert 0 <= cell["y"] <= panel["y"] - cell["height"] + 1


@pytest.mark.parametrize("media", [{"media": "print"}, {"forced_colors": "active"}])
def test_the_shades_outlast_print_and_forced_colours(visit, media):
    page = visit(page_of(5), viewport={"width": 700, "height": 900})
    page.emulate_media(**media)
    expect(page.locator(CHOSEN)).to_have_css("background-color", PALE)
    expect(page.locator(CHOSEN)).to_have_css("print-color-adjust", "exact")
    if "media" in media:
        assert page.locator(".rl-sheet").evaluate("sheet => sheet.scrollWidth <= sheet.clientWidth")


@pytest.mark.parametrize("scripts", [True, False])
def test_a_notebook_shows_each_grid_apart_and_also_without_scripts(visit, scripts):
    outputs = [grid_fragment(grid_of(count), SHADINGS["probability"]) for count in (5, 2000)]
    page = visit(f"<meta charset=utf-8>{''.join(outputs)}".encode(), java_script_enabled=scripts)
    short, long = page.locator(".rl-inspection").all()
    expect(long).to_contain_text("Positions 462 to 1,999 of 2,000 tokens")
    expect(long.locator("tbody td").last).to_have_text("w2011")
    expect(short.locator("tbody td").nth(2)).to_have_text(MARKUP)
    if scripts:
        short.locator("tbody td").first.click()
        expect(page.locator(CHOSEN)).to_have_text(["w0", "w2011"])
        assert "#" not in page.url
