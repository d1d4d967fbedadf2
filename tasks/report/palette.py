"""The colours of figures, pages and the terminal.

Uncertainty runs from light to dark, so it reads without any sense of hue. Classes and runs take
Okabe and Ito's colours, and a line style or a marker besides.
"""

import math
from typing import NamedTuple

INK = "#1c2127"
MUTED = "#5c6570"
GRID = "#e3e6ea"
CORRECT = "#0072b2"
WRONG = "#d55e00"
SERIES = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#1c2127")


class ShadeBand(NamedTuple):
    """The tokens whose cross-entropy is at most `limit`, and over that of the band before."""

    label: str  # the token's probability
    limit: float
    typical: float  # a cross-entropy inside the band
    background: str
    foreground: str


BANDS = (
    ShadeBand("over 80%", -math.log(0.8), 0.1, "#f8f5ec", INK),
    ShadeBand("50–80%", -math.log(0.5), 0.45, "#fce9a9", INK),
    ShadeBand("20–50%", -math.log(0.2), 1.1, "#fbc56c", INK),
    ShadeBand("5–20%", -math.log(0.05), 2.3, "#ef9040", INK),
    ShadeBand("1–5%", -math.log(0.01), 3.8, "#bd4a1f", "#ffffff"),
    ShadeBand("under 1%", math.inf, 7.0, "#6f1d2b", "#ffffff"),
)

# Each band's probability in words, and a cross-entropy inside it. Surest first.
LEGEND: tuple[tuple[str, float], ...] = tuple((band.label, band.typical) for band in BANDS)


def shade(cross_entropy: float) -> tuple[str, str]:
    """The background for a token of this cross-entropy, and a foreground that reads on it."""
    for band in BANDS:
        if cross_entropy <= band.limit:
            return band.background, band.foreground
    return BANDS[-1].background, BANDS[-1].foreground  # for NaN
