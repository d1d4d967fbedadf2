"""Numbers and texts as the pages write them."""

import json
from collections.abc import Callable
from typing import Any

from reslens.core.escaping import visible
from reslens.tasks.report.compared import short_names, size_label
from reslens.tasks.report.figures.pieces import PART

MISSING = "–"


def number(value: float | None, sign: str = "") -> str:
    return MISSING if value is None else f"{value:{sign}.3f}".replace("-", "−")


def percent(share: float | None) -> str:
    return MISSING if share is None else f"{share:.1%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def interval(low: float | None, high: float | None, sign: str = "") -> str:
    return (
        MISSING if low is None or high is None else f"{number(low, sign)} to {number(high, sign)}"
    )


def setting(value: Any) -> str:
    """Text as it is, and all else as JSON."""
    return excerpt(value if isinstance(value, str) else json.dumps(value, default=str), 20_000)


def excerpt(text: str | None, limit: int = 600) -> str:
    """Harmless text of about `limit` characters at most. It says how much of its middle is gone."""
    text = (text or "").replace("\ufffd", PART)
    if len(text) > limit + 40:
        start, end = text[: limit // 3], text[limit // 3 - limit :]
        text = f"{start} ⟨{len(text) - limit:,} characters left out⟩ {end}"
    return visible(text, keep="\n\t")


FILTERS: dict[str, Callable[..., str]] = {
    "number": number,
    "percent": percent,
    "counted": counted,
    "interval": interval,
    "setting": setting,
    "excerpt": excerpt,
    "size": size_label,
    "short": lambda name: short_names([name])[0],
    "thousands": "{:,}".format,
}
