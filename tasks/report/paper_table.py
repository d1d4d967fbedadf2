"""Signals by runs, with intervals, as text for a paper. Names stay text in every format."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

from reslens.core.escaping import spreadsheet_text, visible
from reslens.tasks.analysis.signals import MEANINGS
from reslens.tasks.report.compared import Compared, run_labels

Metrics = dict[str, list[dict[str, Any]]]  # by signal, its row of `metrics` in each run

MAX_LATEX_NAME = 200  # characters; TeX cannot measure a much wider box
_LATEX_SIGNS = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
    # After the end of a row [ and * would be arguments, and the others form ligatures.
    **{sign: f"{{{sign}}}" for sign in "[*`"},
}
# By combining character. Every font encoding has these.
_LATEX_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)


def paper_table(runs: Sequence[Compared], format: str) -> str:
    """Of a measure at each layer, the final layer's row is shown."""
    metrics: Metrics = {}
    for at, run in enumerate(runs):
        for row in run.metrics.to_pylist():
            if row["layer"] in (None, run.info.n_layers) and row["signal"] != "kl_to_final":
                metrics.setdefault(row["signal"], [{}] * len(runs))[at] = row
    order = [name for name in dict.fromkeys([*MEANINGS, *sorted(metrics)]) if name in metrics]
    return TABLE_FORMATS[format](run_labels(runs), {name: metrics[name] for name in order})


def _cells(
    labels: list[str], metrics: Metrics, escape: Callable[[str], str], dash: str
) -> list[list[str]]:
    """The header, a row for each signal, and the class counts."""

    def cell(row: dict[str, Any]) -> str:
        if row.get("auc") is None:
            return dash
        if row["auc_low"] is None:
            return f"{row['auc']:.3f}"
        return f"{row['auc']:.3f} ({row['auc_low']:.3f}{dash}{row['auc_high']:.3f})"

    counts = (f"{row['n_correct']:,} / {row['n_wrong']:,}" for row in metrics["cross_entropy"])
    return [
        [escape(visible(text)) for text in ("AUC (95% interval)", *labels)],
        *([escape(visible(name)), *map(cell, rows)] for name, rows in metrics.items()),
        ["correct / wrong", *counts],
    ]


def _markdown(labels: list[str], metrics: Metrics) -> str:
    def escape(text: str) -> str:  # inside a word, an underscore is no emphasis
        return re.sub(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)

    header, *rows = _cells(labels, metrics, escape, "–")
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _latex(labels: list[str], metrics: Metrics) -> str:
    header, *rows, counts = (" & ".join(r) + r" \\" for r in _cells(labels, metrics, _tex, "--"))
    opening = [r"% Needs \usepackage{booktabs}.", rf"\begin{{tabular}}{{l{'c' * len(labels)}}}"]
    body = [r"\toprule", header, r"\midrule", *rows, r"\midrule", counts, r"\bottomrule"]
    return "\n".join([*opening, *body, r"\end{tabular}"])


def _tex(text: str) -> str:
    """In ASCII, which every engine sets. A letter that pdfLaTeX lacks becomes its code point."""

    def character(sign: str) -> str:
        if sign.isascii():
            return _LATEX_SIGNS.get(sign, sign)
        parts = unicodedata.normalize("NFD", sign)
        letter, marks = parts[0], parts[1:]
        if letter.isascii() and letter.isalpha() and (accent := _LATEX_ACCENTS.get(marks)):
            return f"\\{accent}{{{letter}}}"
        return f"{{[}}U+{ord(sign):04X}]"

    text = unicodedata.normalize("NFC", text)
    if len(text) > MAX_LATEX_NAME:
        text = f"{text[: MAX_LATEX_NAME // 2]}...{text[-MAX_LATEX_NAME // 2 :]}"
    return re.sub("-(?=-)", "-{}", "".join(map(character, text)))


def _csv(labels: list[str], metrics: Metrics) -> str:
    """Three columns for each run, with every digit."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    names = (label + end for label in labels for end in ("", " low", " high"))
    writer.writerow(["signal", *(spreadsheet_text(visible(name)) for name in names)])
    for name, rows in metrics.items():
        numbers = (row.get(key) for row in rows for key in ("auc", "auc_low", "auc_high"))
        writer.writerow([spreadsheet_text(visible(name)), *numbers])
    return text.getvalue().removesuffix("\n")


TABLE_FORMATS = {"markdown": _markdown, "latex": _latex, "csv": _csv}
