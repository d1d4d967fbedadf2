"""Signals by runs, with intervals, as text for a paper. Names stay text in every format."""

import re
import textwrap
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pylatexenc.latexencode import unicode_to_latex

from reslens.core.escaping import markdown_table, markdown_text, visible
from reslens.storage.run_summary import Verdict
from reslens.tasks.analysis.slices import Slicing
from reslens.tasks.report.compared_runs import Compared, run_labels, with_checkpoints
from reslens.tasks.report.tables.csv_tables import gains_csv, runs_csv, slices_csv
from reslens.tasks.report.tables.table_columns import (
    GAIN,
    Column,
    TableContents,
    judged_signals,
    run_column,
    slice_columns,
)
from reslens.tasks.report.wording import describe_slicing, slicing_caveats
from reslens.tasks.stats.estimates import Estimate, end_text, interval_text

TABLE_FORMATS = ("markdown", "latex", "csv")
_MAX_SLICE_COLUMNS = 6  # more go on in another table
_BOLD_MEANS = "In bold: the best, and those whose paired 95% interval from it holds 0."
_GAINS_MEAN = (
    "In bold: a gain. The intervals of a column allow for the number of its signals, by "
    "Bonferroni's rule, so all hold together 95% of the time."
)

MAX_NAME = 200  # characters; TeX cannot measure a much wider box
# pylatexenc spells these, and any other script, with commands that a plain document lacks.
_NEEDS_A_PACKAGE = re.compile("[«»ÐÞðþĄąĐđĘęĮįŉŊŋŲų]|[^\0-\u017fΑ-ώ–—‘’“”…€←→≈≠≤≥]")
# It leaves these as they are. After the end of a row [ and * would be arguments, ` forms ligatures,
# and the default fonts have other glyphs for | and ".
_SIGNS = {"[": "{[}", "*": "{*}", "`": "{`}", "|": r"\textbar{}", '"': r"\texttt{\char34}"}


@dataclass(frozen=True)
class _Cells:
    """Escaped for one format."""

    header: list[str]
    body: list[list[str]]
    footer: list[list[str]]


@dataclass(frozen=True)
class _Format:
    escape: Callable[[str], str]
    dash: str
    minus: str
    bold: Callable[[str], str]
    table: Callable[[_Cells], str]
    remark: Callable[[str], str]  # a paragraph beside the table
    opening: str = ""

    def text(self, text: str) -> str:
        return self.escape(visible(text))


def paper_table(
    runs: Sequence[Compared], format: str, contents: TableContents | None = None
) -> str:
    """One table of all runs, or one for each if they are sliced.

    Of a measure at each layer, the final layer's is shown.
    """
    runs = with_checkpoints(runs)
    contents = (contents or TableContents()).among(runs)
    is_sliced = any(run.slicing for run in runs)
    # Programs read the CSV's headings, which name the model only where there are several.
    labels = run_labels(runs, always_model=format != "csv" or is_sliced)
    if format == "csv":
        write = gains_csv if contents.metric == GAIN else slices_csv if is_sliced else runs_csv
        return write(labels, runs, contents)
    form, parts = _FORMATS[format], []
    if contents.metric == GAIN:
        table = form.table(_gain_cells(labels, runs, contents, form))
        return f"{form.opening}{table}\n\n{form.remark(_GAINS_MEAN)}"
    if is_sliced:
        for label, run in zip(labels, runs, strict=True):
            if run.slicing:
                parts += _sliced(label, run, run.slicing, contents, form)
    else:
        columns = [run_column(*pair, contents) for pair in zip(labels, runs, strict=True)]
        parts.append(form.table(_cells(columns, contents, form)))
    legend = f"{form.remark(_BOLD_MEANS)}\n" if format == "latex" else ""
    return form.opening + legend + "\n\n".join(parts)


def _sliced(
    label: str, run: Compared, slicing: Slicing, contents: TableContents, form: _Format
) -> list[str]:
    parts = [form.remark(f"{label}, by {slicing.column}:")]
    columns = slice_columns(run, slicing, contents)
    at_once = _MAX_SLICE_COLUMNS // 2 if contents.against else _MAX_SLICE_COLUMNS
    for start in range(0, len(columns), at_once):
        cells = _cells(columns[start : start + at_once], contents, form)
        if start == 0 and contents.metric == "auc":
            alone = [form.text(f"{slicing.column} alone"), _number_cell(slicing.alone, form)]
            cells.footer.insert(0, alone + [""] * (len(cells.header) - len(alone)))
        parts.append(form.table(cells))
    sentences = [describe_slicing(slicing, contents.signals), *slicing_caveats(slicing)]
    return [*parts, form.remark(" ".join(sentences))]


def _cells(columns: Sequence[Column], contents: TableContents, form: _Format) -> _Cells:
    header = [form.text(f"{contents.metric.upper()} (95% interval)")]
    body = [[form.text(signal)] for signal in contents.signals]
    counts = ["correct / wrong"]
    for column in columns:
        header.append(form.text(column.heading))
        for signal, row in zip(contents.signals, body, strict=True):
            row.append(_number_cell(column.estimate(signal), form, signal in column.best))
        counts.append("{:,} / {:,}".format(*column.counts()))
        if contents.against:
            header.append(form.text(f"less {contents.against}"))
            for signal, row in zip(contents.signals, body, strict=True):
                row.append(_difference_cell(column.difference(signal), form))
            counts.append("")
    return _Cells(header, body, [counts])


def _gain_cells(
    labels: Sequence[str], runs: Sequence[Compared], contents: TableContents, form: _Format
) -> _Cells:
    def cell(verdict: Verdict | None) -> str:
        if verdict is None or verdict.gain is None:
            return form.dash
        text = _difference_cell(Estimate(verdict.gain, verdict.gain_low, verdict.gain_high), form)
        return form.bold(text) if verdict.outcome == "gain" else text

    header = [form.text(heading) for heading in ("AUC added to control (95% interval)", *labels)]
    body = [
        [form.text(signal), *(cell(run.gains.get(signal)) for run in runs)]
        for signal in judged_signals(runs, contents)
    ]
    controls, n_tested, counts = ["AUC of control"], ["signals tested"], ["correct / wrong"]
    for run in runs:
        auc = run.summary.control_auc
        controls.append(form.dash if auc is None else _digits(auc, form))
        n_tested.append(str(sum(verdict.gain is not None for verdict in run.gains.values())))
        counts.append(f"{run.summary.n_correct:,} / {run.summary.n_wrong:,}")
    return _Cells(header, body, [controls, n_tested, counts])


def _number_cell(estimate: Estimate | None, form: _Format, is_bold: bool = False) -> str:
    if estimate is None:
        return form.dash
    value = _digits(estimate.value, form)
    if is_bold:
        value = form.bold(value)
    if estimate.low is None or estimate.high is None:
        return value
    ends = [end_text(end).replace("-", form.minus) for end in (estimate.low, estimate.high)]
    between = " to " if estimate.low < 0 else form.dash  # which would run into a minus
    return f"{value} ({between.join(ends)})"


def _difference_cell(estimate: Estimate | None, form: _Format) -> str:
    if estimate is None:
        return form.dash
    value = _digits(estimate.value, form, "+")
    if estimate.low is None or estimate.high is None:
        return value
    return f"{value} ({interval_text(estimate.low, estimate.high, '+').replace('-', form.minus)})"


def _digits(value: float, form: _Format, sign: str = "") -> str:
    return f"{value:{sign}z.3f}".replace("-", form.minus)


def _latex_table(cells: _Cells) -> str:
    def lines_of(rows: list[list[str]]) -> list[str]:
        return [" & ".join(row) + r" \\" for row in rows]

    alignments = "l" + "c" * (len(cells.header) - 1)
    lines = [
        r"\begin{tabular}{" + alignments + "}",
        r"\toprule",
        *lines_of([cells.header]),
        r"\midrule",
        *lines_of(cells.body),
        r"\midrule",
        *lines_of(cells.footer),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines)


def _latex_comment(text: str) -> str:
    """Escaped all the same, so that it can be pasted into a caption."""
    words = [latex_text(word) for word in visible(text).split()]
    lines = textwrap.wrap(" ".join(words), 96, break_long_words=False, break_on_hyphens=False)
    return "\n".join(f"% {line}" for line in lines)


def latex_text(text: str) -> str:
    """In ASCII, which every engine sets. A letter that pdfLaTeX lacks becomes its code point."""
    text = unicodedata.normalize("NFC", text)
    if len(text) > MAX_NAME:
        half = MAX_NAME // 2
        text = f"{text[:half]}...{text[-half:]}"
    escaped = "".join(_escape(character) for character in text)
    return re.sub("-(?=-)", "-{}", escaped)  # or hyphens in a row would be set as a dash


def _escape(character: str) -> str:
    escaped: str = _SIGNS.get(character) or unicode_to_latex(character, unknown_char_warning=False)
    if _NEEDS_A_PACKAGE.match(character) or not escaped.isascii():
        return "{[}" + f"U+{ord(character):04X}]"
    return escaped


_FORMATS = {
    "markdown": _Format(
        escape=markdown_text,
        dash="–",
        minus="-",
        bold=lambda text: f"**{text}**",
        table=lambda cells: markdown_table(cells.header, [*cells.body, *cells.footer]),
        remark=markdown_text,
    ),
    "latex": _Format(
        escape=latex_text,
        dash="--",
        minus="$-$",
        bold=lambda text: r"\textbf{" + text + "}",
        table=_latex_table,
        remark=_latex_comment,
        opening="% Needs \\usepackage{booktabs}.\n",
    ),
}
