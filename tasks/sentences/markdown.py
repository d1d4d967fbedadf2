"""An answer as its reader takes it: sentences without their Markdown and their citation marks."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import TYPE_CHECKING, Literal, NamedTuple

from reslens.tasks.sentences.splitting import TextSpan, split_sentences

if TYPE_CHECKING:
    from markdown_it import MarkdownIt

Layout = Literal["prose", "heading", "table_header", "table_row", "code", "reference"]

_SOURCE = r"(?:source|passage|doc(?:ument)?|ref(?:erence)?|chunk|excerpt|context|cit(?:e|ation))s?"
_NUMBERS = r"\#?\d{1,3}(?:\ ?(?:[,;&–-]|,?\ and)\ ?(?:[a-z]+\ )?\d{1,3}){0,9}"
_CITATION = rf"""(?:
    \[\^[\w-]{{1,30}}\] | \[\[?{_NUMBERS}\]\]?(?:\([^()\s]*\))? | 【[^【】\n]{{1,60}}】
  | <sup>\[[^<>\n]{{1,30}}\]</sup> | (?<=[.!?])(?:[¹²³⁰⁴-⁹]+|<sup>[\d,\ ]{{1,9}}</sup>)
  | [(\[](?:(?:see|from|per|in)\ )?{_SOURCE}(?:[\ _-]?{_NUMBERS}|:[^()\[\]\n]{{1,80}})[)\]](?!\()
  | [(\[][\w/-]{{1,60}}\.(?:pdf|md|txt|docx?|html?)(?:[,\#][^()\[\]\n]{{1,20}})?[)\]](?!\()
)"""
_CITATIONS = re.compile(rf"\ ?{_CITATION}(?:,?\ ?{_CITATION})*", re.I | re.X)
_CITATIONS_AFTER_STOP = re.compile(rf"(?<=[.!?。！？])(?:\ ?{_CITATION})+", re.I | re.X)
_REFERENCE = re.compile(rf"\W*(?:\[\^?[\w-]{{1,30}}\]:|{_SOURCE}[*_]*:|{_SOURCE}\W*$)", re.I)
_BLOCK_MARKS = re.compile(r"^(?:(?:>|#+|[-*+•]|\(?(?:\d{1,3}|[a-z])[.)]|\[[ x]\])\s+(?=\S))+")
_STEP = re.compile(r"^step \d+[:.]\s+", re.I)
_BOLD_LINE = re.compile(r"(\*\*|__)[^*_.!]+\1:?")
_LINE_BREAK = re.compile(r"\r\n?|\n")


class PlainSentence(NamedTuple):
    text: str
    layout: Layout


class _Line(NamedTuple):
    layout: Layout = "prose"
    text: str | None = None  # where the line's own characters do not say what it means


def split_answer(text: str) -> list[TextSpan]:
    """As `split_sentences`. A citation mark ends its sentence, and a table's row stays whole."""
    marks = {mark.start(): mark.end() for mark in _CITATIONS_AFTER_STOP.finditer(text)}
    unmarked = _CITATIONS_AFTER_STOP.sub(lambda mark: " " * len(mark[0]), text)
    lines = _Lines(text)
    spans: list[TextSpan] = []
    for start, end in split_sentences(unmarked):
        is_in_row = lines.at(start).layout in ("table_header", "table_row")
        if spans and is_in_row and lines.number(spans[-1].end - 1) == lines.number(start):
            start = spans.pop().start
        spans.append(TextSpan(start, marks.get(end, end)))
    return spans


def plain_sentences(text: str, spans: Sequence[TextSpan]) -> list[PlainSentence]:
    """One for each span. A table's row names its columns."""
    lines = _Lines(text)
    sentences = []
    for start, end in spans:
        line, written = lines.at(start), text[start:end]
        if line.layout == "code":
            written = re.sub(r"(?m)^\s*(```|~~~).*$", "", written)
            sentences.append(PlainSentence(" ".join(written.split()), "code"))
        else:
            sentences.append(PlainSentence(line.text or _plain(written), line.layout))
    return sentences


def with_named_columns(text: str, spans: Sequence[TextSpan]) -> list[str]:
    """The text of each span, where one that starts a table's row is that row with its header."""
    if "|" not in text:
        return [text[start:end] for start, end in spans]
    lines = _Lines(text)
    rows = [lines.at(start).text if lines.is_whole(start, end) else None for start, end in spans]
    return [row or text[start:end] for row, (start, end) in zip(rows, spans, strict=True)]


class _Lines:
    """What each line of a text is part of."""

    def __init__(self, text: str) -> None:
        self._starts = [0, *(gap.end() for gap in _LINE_BREAK.finditer(text))]
        self._texts = _LINE_BREAK.split(text)
        self._lines = [_Line()] * len(self._texts)
        self._find_references()
        self._find_blocks(text)

    def number(self, offset: int) -> int:
        return bisect_right(self._starts, offset) - 1

    def at(self, offset: int) -> _Line:
        return self._lines[self.number(offset)]

    def is_whole(self, start: int, end: int) -> bool:
        return end - start == len(self._texts[self.number(start)].strip())

    def _find_references(self) -> None:
        """A footnote, "Source: ...", or an item of the list under "Sources"."""
        in_list = False
        for number, line in enumerate(self._texts):
            is_item = _BLOCK_MARKS.match(line.strip()) or line.startswith("[")
            if _REFERENCE.match(line) or (in_list and is_item):
                self._lines[number], in_list = _Line("reference"), True
            elif line.strip():
                in_list = False

    def _find_blocks(self, text: str) -> None:
        header: list[str] = []
        tokens = _parser().parse(text)
        for index, (token, following) in enumerate(pairwise([*tokens, None])):
            if token is None or token.map is None:
                continue
            first, stop = token.map
            if token.type == "fence":
                self._lines[first:stop] = [_Line("code")] * (stop - first)
            elif token.type == "heading_open" and token.markup.startswith("#"):
                self._lines[first] = _Line("heading")
            elif token.type == "paragraph_open" and token.level == 0:
                has_more = any(line.strip() for line in self._texts[first + 1 : first + 3])
                if has_more and _BOLD_LINE.fullmatch(self._texts[first].strip()):
                    self._lines[first] = _Line("heading")
            elif token.type == "tr_open" and following:
                cells = []
                while tokens[index].type != "tr_close":
                    if tokens[index].type == "inline":
                        cells.append(_plain(tokens[index].content))
                    index += 1
                if following.type == "th_open":
                    header, self._lines[first] = cells, _Line("table_header")
                elif "|" in self._texts[first]:
                    self._lines[first] = _Line("table_row", _row(header, cells))


def _row(header: list[str], cells: list[str]) -> str:
    named = zip(header, cells, strict=True)
    return ", ".join(f"{name}: {cell}" if name else cell for name, cell in named if cell)


def _plain(written: str) -> str:
    written = _CITATIONS.sub("", _BLOCK_MARKS.sub("", written).replace("<br>", " "))
    pieces = []
    for token in _parser().parseInline(written)[0].children or ():
        pieces.append(" " if token.type.endswith("break") else token.content)
    text = "".join(pieces).replace("**", "")  # of an emphasis that spans sentences
    return _STEP.sub("", _BLOCK_MARKS.sub("", " ".join(text.split())))


@cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt  # not above, since a model can be read without it

    # Models indent their lists freely, and what looks like a tag may be a claim's own words.
    return MarkdownIt("commonmark", {"html": False}).enable("table").disable("code")
