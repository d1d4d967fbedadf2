"""Numbers and texts as pages and figures write them."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from reslens.core.escaping import visible
from reslens.tasks.report.pieces import PART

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


def short_names(names: Sequence[str]) -> list[str]:
    """Hub ids and paths by their last part, wherever that is unambiguous."""
    last = {name: name.replace("\\", "/").rstrip("/").rpartition("/")[2] or name for name in names}
    uses = Counter(last.values())
    return [last[name] if uses[last[name]] == 1 else name for name in names]


def size_label(parameters: float) -> str:
    """124M, 1.56B."""
    rounded = float(f"{parameters:.3g}")
    units = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K"))
    scale, suffix = next((unit for unit in units if rounded >= unit[0]), (1, ""))
    return f"{rounded / scale:g}{suffix}"


def tally(reasons: Sequence[str]) -> list[tuple[str, int]]:
    """The commonest twenty with their counts, and the rest as one."""
    common = Counter(reasons).most_common(20)
    rest = len(reasons) - sum(count for _, count in common)
    return [*common, ("other reasons", rest)] if rest else common


FILTERS: dict[str, Callable[..., Any]] = {
    "number": number,
    "percent": percent,
    "counted": counted,
    "interval": interval,
    "setting": setting,
    "excerpt": excerpt,
    "tally": tally,
    "size": size_label,
    "short": lambda name: short_names([name])[0],
    "thousands": "{:,}".format,
}
