"""Numbers, names, texts and slices as pages, figures and the terminal write them."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from reslens.core.escaping import visible
from reslens.tasks.analysis.results import MEANINGS
from reslens.tasks.analysis.slices import Slicing
from reslens.tasks.classify.classifiers import CLASSIFIERS, classifier_title
from reslens.tasks.data.source import BUILT_IN
from reslens.tasks.stats.bootstrap import ROUGH_BELOW
from reslens.tasks.stats.estimates import interval_text

MISSING = "–"
PARTIAL_CHARACTER = "⟨part⟩"  # stands for bytes that are not a whole character
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.-]+")
_AT_REVISION = re.compile(r"(?:\w[\w.-]*/)?(?P<short>[\w.-]+@(?:refs/\w+/)?[\w.-]+)")
_FILE_ENDING = re.compile(r"\.[a-zA-Z]\w*$")
_NOTE_LENGTH = 40  # about that of an excerpt's note, so that cutting never makes a text longer
_MAX_SETTING = 20_000  # characters
_MOST_SIGNALS_NAMED = 3  # in one sentence
# Of the signals whose names, with spaces for underscores, would not do.
_SIGNAL_TITLES = {
    "cross_entropy": "final-layer cross-entropy",
    "entropy": "final-layer entropy",
    "kl_to_final": "KL to the final layer",
    "cross_entropy_area": "area under the cross-entropy",
    "max_cross_entropy": "highest cross-entropy",
    "sequence_cross_entropy": "whole answer's cross-entropy",
    "top_token_changes": "count of top-token changes",
    "novel_words": "share of novel words",
    "non_entailment": "non-entailment",
    "self_consistency": "self-consistency",
    "negative_self_certainty": "negative self-certainty",
    "negative_coe_r": "negative CoE-R",
    "negative_coe_c": "negative CoE-C",
    "rauq": "RAUQ score",
    "cocoa": "CoCoA score",
    "p_true": "P(true) score",
}


def number(value: float | None, sign: str = "", places: int = 3) -> str:
    """With `sign="+"`, a positive number has its sign too."""
    if value is None:
        return MISSING
    return f"{value:{sign}z.{places}f}"


def percent(share: float | None) -> str:
    """As `percent` in numbers.js writes it."""
    if share is None:
        return MISSING
    if 0 < share < 0.0005:
        return "<0.1%"
    return f"{share:.1%}"


def nats(value: float) -> str:
    """As `natsText` in numbers.js writes it."""
    if not math.isfinite(value):
        return "∞"
    return f"{max(value, 0):z.2f}"


def interval(low: float | None, high: float | None, sign: str = "", places: int = 3) -> str:
    if low is None or high is None:
        return MISSING
    return interval_text(low, high, sign, places)


def with_interval(
    value: float | None, low: float | None, high: float | None, sign: str = ""
) -> str:
    if low is None:
        return number(value, sign)
    return f"{number(value, sign)} (95% interval {interval(low, high, sign)})"


def counted(count: int, noun: str) -> str:
    """1 token, 1,200 tokens."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def size_label(parameters: float) -> str:
    """124M, 1.56B."""
    rounded = float(f"{parameters:.3g}")
    for scale, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")):
        if rounded >= scale:
            return f"{rounded / scale:g}{suffix}"
    return f"{rounded:g}"


def layer_ranges(layers: Sequence[int]) -> str:
    """layer 3; layers 1 to 7, 9."""
    if len(layers) == 1:
        return f"layer {layers[0]}"
    starts = [layer for layer in layers if layer - 1 not in layers]
    ends = [layer for layer in layers if layer + 1 not in layers]
    ranges = []
    for start, end in zip(starts, ends, strict=True):
        ranges.append(str(start) if start == end else f"{start} to {end}")
    return f"layers {', '.join(ranges)}"


def enumerated(phrases: Sequence[str]) -> str:
    """a; a and b; a, b, and c."""
    if len(phrases) <= 2:
        return " and ".join(phrases)
    return f"{', '.join(phrases[:-1])}, and {phrases[-1]}"


def capitalised(text: str) -> str:
    return text[:1].upper() + text[1:]


def signal_title(name: str) -> str:
    """In plain words, which can follow "the". A name that a user gave stands in quotes."""
    if name.startswith("detector:"):
        return f"detector “{name.removeprefix('detector:')}”"
    if name not in MEANINGS:
        return f"score “{name}”"
    if name in CLASSIFIERS:
        return classifier_title(name)
    return _SIGNAL_TITLES.get(name, name.replace("_", " "))


def _signals_in_words(names: Sequence[str]) -> str:
    titles = [f"the {signal_title(name)}" for name in names]
    if len(titles) > _MOST_SIGNALS_NAMED:
        named = titles[: _MOST_SIGNALS_NAMED - 1]
        titles = [*named, f"{len(titles) - len(named)} other signals"]
    return enumerated(titles)


def harmless(text: str) -> str:
    """With its lines and tabs, and any other control character as its escape."""
    return visible(text.replace("\r\n", "\n").replace("\ufffd", PARTIAL_CHARACTER), keep="\n\t")


def excerpt(text: str | None, limit: int = 600) -> str:
    """Harmless text of about `limit` characters at most. It says how much of its middle is gone."""
    text = (text or "").replace("\ufffd", PARTIAL_CHARACTER)
    if len(text) > limit + _NOTE_LENGTH:
        start_length = limit // 3
        end_length = limit - start_length
        note = f"⟨{len(text) - limit:,} characters left out⟩"
        text = f"{text[:start_length]} {note} {text[-end_length:]}"
    return visible(text, keep="\n\t")


def setting(value: object) -> str:
    """Text as it is, and all else as JSON."""
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    return excerpt(text, _MAX_SETTING)


def token_text(text: str | None) -> str:
    """A token that only begins a character has no text of its own."""
    return (text or PARTIAL_CHARACTER).replace("\ufffd", PARTIAL_CHARACTER)


def token_label(text: str | None) -> str:
    """A token on its own, on one line. One that is all white space is made visible."""
    label = visible(token_text(text).replace("\n", "↵"))
    if label.isspace():
        return "␣" * len(label)
    return label


def last_part(name: str) -> str:
    """Of a hub id, or of a path on any system."""
    if on_hub := _AT_REVISION.fullmatch(name):
        return on_hub["short"]
    return name.replace("\\", "/").rstrip("/").rpartition("/")[2] or name


def short_names(names: Sequence[str]) -> list[str]:
    """Hub ids and paths by their last part, wherever that is unambiguous."""
    uses = Counter(last_part(name) for name in set(names))
    return [last_part(name) if uses[last_part(name)] == 1 else name for name in names]


def shareable(name: str) -> str:
    """A hub id whole, and of a path only its last part."""
    is_local = _FILE_ENDING.search(name) or os.path.lexists(name)
    if (_HUB_ID.fullmatch(name) or _AT_REVISION.fullmatch(name)) and not is_local:
        return name
    if name not in BUILT_IN and last_part(name) in BUILT_IN:
        return f"./{last_part(name)}"  # or it would name the built-in data set
    return last_part(name)


class DescribedSlicing(NamedTuple):
    slicing: Slicing
    finding: str
    caveats: str


def described(slicing: Slicing) -> DescribedSlicing:
    finding = f"{_describe_worst_value(slicing)} {describe_slicing(slicing)}".strip()
    thin = f"An AUC marked * rests on fewer than {ROUGH_BELOW} correct or wrong answers."
    return DescribedSlicing(slicing, finding, " ".join([thin, *slicing_caveats(slicing)]))


def _describe_worst_value(slicing: Slicing) -> str:
    aucs = slicing.main_aucs()
    if slicing.n_values == 1:
        return ""
    if len(aucs) < 2:
        return (
            f"No value can be called the worst: that takes two with {ROUGH_BELOW} correct and "
            f"{ROUGH_BELOW} wrong answers each."
        )
    (worst, lowest), (best, highest) = aucs[0], aucs[-1]
    signal = _signals_in_words([slicing.main_signal])
    sentence = (
        f"By answer, {signal} does worst where {slicing.column} is “{excerpt(worst, 80)}”, with "
        f"an AUC of {with_interval(*lowest)}, against {number(highest.value)} for "
        f"“{excerpt(best, 80)}”."
    )
    if lowest.high is None or highest.low is None or lowest.high >= highest.low:
        sentence += " Their intervals do not rule out that this is chance."
    return sentence


def describe_slicing(slicing: Slicing, signals: Sequence[str] | None = None) -> str:
    """The finding, about these signals or else about all."""
    signals = slicing.main_signal_first if signals is None else signals
    column, alone = slicing.column, slicing.alone
    if slicing.n_values == 1:
        return f"Every labelled answer has the same {column}, so it tells nothing."
    if alone is None:
        return f"There are too few correct and wrong answers to give {column} an AUC of its own."
    sentences = [f"Knowing only {column} gives an out-of-fold AUC of {with_interval(*alone)}."]
    if alone.high is not None and alone.high < 0.5:
        sentences.append("It is under 0.5 as a value's other answers tend to the opposite label.")
    explained = [signal for signal in signals if slicing.is_explained(signal)]
    rivalled = [
        signal for signal in signals if slicing.is_rivalled(signal) and signal not in explained
    ]
    if explained:
        if slicing.within.counts().n_wrong:
            reason = "within its values, under half of the lead over chance is left"
        else:
            reason = "no value has both correct and wrong answers"
        whose = _signals_in_words(explained)
        sentences.append(f"That explains most of the AUC of {whose}: {reason}.")
    if rivalled:
        sentences.append(_describe_rivalry(slicing, alone.value, rivalled))
    return " ".join(sentences)


def _describe_rivalry(slicing: Slicing, alone: float, signals: Sequence[str]) -> str:
    beaten, neared = [], []
    for signal in signals:
        auc = slicing.overall.estimate(signal)
        if auc and auc.value < alone:
            beaten.append(signal)
        else:
            neared.append(signal)
    clauses = []
    if beaten:
        clauses.append(f"has a higher AUC than {_signals_in_words(beaten)}")
    if neared:
        clauses.append(f"gets over half as far above chance as {_signals_in_words(neared)}")
    keep = "that signal keeps most of its" if len(signals) == 1 else "they keep most of their"
    return f"The column alone {', and '.join(clauses)}. But within its values {keep} lead."


def slicing_caveats(slicing: Slicing) -> list[str]:
    caveats = []
    if slicing.inside_groups and slicing.n_values > 1:
        caveats.append(
            "No value occurs in two groups, so single answers stand in for groups in each value's "
            "interval and in the column's folds."
        )
    if len(slicing.by_value) < slicing.n_values:
        caveats.append(
            f"The {len(slicing.by_value)} commonest of {counted(slicing.n_values, 'value')} are "
            "listed. All count within values."
        )
    return caveats
