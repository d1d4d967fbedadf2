"""Which part wrote a word, on an inspection's page."""

from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect

from reslens.tasks.lens.parts import Attribution, LogitParts
from reslens.tasks.report.grid_cells import SHADINGS
from reslens.tasks.report.pages.inspection_page import grid_page
from tests.report.runs import SCREENS, assert_readable
from tests.report.test_grid_page import grid_of


def page_with(attention, mlp):
    """These are of the first layers. The raw logit points to layer 1's attention instead."""
    grid = grid_of(3)
    shape = (3, grid.n_layers, len(grid.tracked))
    added = np.zeros((2, *shape), np.float32)
    added[0, -1, : len(attention), 0], added[1, -1, : len(mlp), 0] = attention, mlp
    centred = LogitParts(np.zeros(shape[::2], np.float32), *added, np.zeros(shape[2], np.float32))
    raw = replace(centred, attention=centred.attention + 50 * (np.arange(shape[1]) == 0)[:, None])
    return grid_page(grid, SHADINGS["probability"], {}, Attribution(raw, centred))


@pytest.mark.parametrize(
    ("attention", "mlp", "phrases"),
    [
        ([1, 0.5], [-1, 4], ["The MLP of layer 2 does most", "+4.00 to a centred logit of 4.50"]),
        ([1, 1], [1, 1.1], ["No single part", "of 4.10, the MLP of layer 2 adds +1.10"]),
        (
            [1, -3],
            [0, 1],
            ["does not favour", "-1.00, and the attention of layer 2 lowers it most"],
        ),
    ],
)
def test_the_page_opens_with_the_part_that_wrote_the_word(visit, attention, mlp, phrases):
    page = visit(page_with(attention, mlp))
    for phrase in phrases:
        expect(page.locator("#finding")).to_contain_text(phrase)
    expect(page.locator("#finding")).to_be_in_viewport()


@SCREENS
def test_centred_parts_come_first_beside_their_layer(visit, screen):
    page = visit(page_with([1], [2]), **screen)
    table = page.locator("#parts table").first
    row = table.locator("tbody tr").nth(1)
    expect(row.locator("> *")).to_have_text(
        ["1", "+1.00", "+2.00", "3.00", "+51.00", "+2.00", "53.00"]
    )
    table.evaluate("table => { table.scrollIntoView(); table.parentNode.scrollLeft = 9999 }")
    expect(row.locator("th")).to_be_in_viewport(ratio=0.99)
    assert_readable(page)
