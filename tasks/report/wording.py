"""Numbers and texts as pages and figures write them."""

import json
import math
import os
import re
import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from reslens.core.escaping import visible
from reslens.storage.records import RunInfo
from reslens.tasks.report.pieces import PART

MISSING = "–"
# The options and settings that name a file or folder, or else something on the hub.
_PLACES = re.compile(r"(\w+_)?(model|dataset|detector|lens|labels|scores|from|db)(_name)?")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|[^\s'"])+""")


def number(value: float | None, sign: str = "") -> str:
    return MISSING if value is None else f"{value:{sign}z.3f}"


def percent(share: float | None) -> str:
    """As `percent` in elements.js writes it."""
    return MISSING if share is None else "<0.1%" if 0 < share < 0.0005 else f"{share:.1%}"


def nats(value: float) -> str:
    """As `twoPlaces` in elements.js writes it."""
    return f"{max(value, 0):z.2f}" if math.isfinite(value) else "∞"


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
    last = {name: _last_part(name) for name in names}
    uses = Counter(last.values())
    return [last[name] if uses[last[name]] == 1 else name for name in names]


def shareable(name: str) -> str:
    """A hub id whole, and of a path only its last part."""
    is_file = re.search(r"\.[a-zA-Z]\w*$", name)
    on_hub = _HUB_ID.fullmatch(name) and not is_file and not os.path.lexists(name)
    return name if on_hub else _last_part(name)


def for_sharing(info: RunInfo) -> RunInfo:
    """`info` with no path of the author's machine."""
    in_folder = len(info.model_revision) == 64  # a hash of its files; a hub's commit is shorter

    def cut(option: str, value: Any) -> Any:
        if not isinstance(value, str) or not _PLACES.fullmatch(option):
            return value
        is_path = in_folder if option == "model" else option.startswith(("detector", "lens"))
        return _last_part(value) if is_path else shareable(value)

    words = _SHELL_WORD.findall(info.command)
    end = words.index("--") if "--" in words else len(words)  # prompts follow it
    for at, flag in enumerate(words[: end - 1]):
        if flag.startswith("--") and _PLACES.fullmatch(option := flag[2:].replace("-", "_")):
            words[at + 1] = shlex.quote(cut(option, *shlex.split(words[at + 1])))
    return replace(
        info,
        model=cut("model", info.model),
        dataset=cut("dataset", info.dataset),
        settings={name: cut(name, value) for name, value in info.settings.items()},
        command=info.command if words == _SHELL_WORD.findall(info.command) else " ".join(words),
    )


def _last_part(name: str) -> str:
    return name.replace("\\", "/").rstrip("/").rpartition("/")[2] or name


def layer_ranges(layers: Sequence[int]) -> str:
    """layer 3; layers 1 to 7, 9."""
    runs = [
        [layer for _, layer in run]
        for _, run in groupby(enumerate(layers), lambda at: at[1] - at[0])
    ]
    listed = ", ".join(f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"layer{'s' * (len(layers) > 1)} {listed}"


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
    "nats": nats,
    "shareable": shareable,
    "layer_ranges": layer_ranges,
    "tally": tally,
    "size": size_label,
    "short": lambda name: short_names([name])[0],
    "thousands": "{:,}".format,
}
