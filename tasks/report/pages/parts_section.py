"""The parts of the tracked words' logits, as a section of an inspection's page."""

import base64

from markupsafe import Markup

from reslens.tasks.lens.parts import Attribution
from reslens.tasks.lens.positions import Grid
from reslens.tasks.report.pages.document import fill
from reslens.tasks.report.parts_table import CENTRED_MEANING, word_tables


def parts_section(grid: Grid, attribution: Attribution, figure_png: bytes | None = None) -> str:
    """After the text's last token. A notebook gets it without the figure."""
    image = Markup(base64.b64encode(figure_png).decode()) if figure_png else None
    return fill(
        "logit_parts.html",
        tables=word_tables(grid, attribution, len(grid.token_ids) - 1),
        image=image,
        centred_meaning=CENTRED_MEANING,
        lens=grid.lens,
    )


def with_section(page: bytes, section: str) -> bytes:
    """The page with one more section at its end. A user's text is escaped, so it has no footer."""
    body, footer_tag, footer = page.rpartition(b"<footer")
    return body + section.encode() + footer_tag + footer
