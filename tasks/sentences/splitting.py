"""A text's sentences, each with its place in the text.

sentencex finds the sentences of prose. The layout that it does not know is read here: each item of
a list, heading and row of a table ends with its line, and a fenced block of code stays whole.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

_LINE = re.compile(r"[^\r\n]+")
_FENCE = re.compile(r"\s*(`{3,}(?=[^`]*$)|~{3,})")
# What only numbers an item: "1.", "(a)", "iv.", "**2.**", "### 3.1." or "Step 4.".
_MARKER = re.compile(
    r"[\W_]*(?:(?:step )?\d{1,3}(?:\.\d{1,3})*|[a-z]|[ivx]{2,4})[.)、][\W_]*", re.I
)
_ITEM_START = re.compile(r"(?:[a-z]|[ivx]{2,4})[.)]\s")
_KEY_START = re.compile(r"[\w ]{1,40}:(?:\s|$)")
_CLOSING_MARKS = re.compile(r"[^\w\s]*_*(?=\s|$)")


class TextSpan(NamedTuple):
    """`text[start:end]`, in code points."""

    start: int
    end: int


def split_sentences(text: str) -> list[TextSpan]:
    """In order and without overlap. Only the white space around them belongs to none."""
    pieces: list[TextSpan] = []
    for block, is_code in _blocks(text):
        pieces += [block] if is_code else _prose_sentences(text, block)
    trimmed = [_trimmed(text, piece) for piece in pieces]
    return _without_fragments(text, [piece for piece in trimmed if piece.start < piece.end])


def _blocks(text: str) -> list[tuple[TextSpan, bool]]:
    """The stretches that no sentence leaves, and whether each is code."""
    blocks: list[tuple[TextSpan, bool]] = []
    open_fence = None
    previous = None  # the line before, if it is prose
    for line in _LINE.finditer(text):
        fence = _FENCE.match(line[0])
        is_code = bool(open_fence or fence)
        if open_fence or (previous and not is_code and _is_wrapped(text, previous, line)):
            blocks[-1] = (TextSpan(blocks[-1][0].start, line.end()), is_code)
        else:
            blocks.append((TextSpan(*line.span()), is_code))
        if fence and not open_fence:
            open_fence = fence[1]
        elif fence and open_fence and fence[1].startswith(open_fence):
            open_fence = None
        previous = None if is_code else line
    return blocks


def _is_wrapped(text: str, previous: re.Match[str], line: re.Match[str]) -> bool:
    """Whether a line only goes on with the one before, as in a text wrapped at a fixed width."""
    before, after = previous[0].strip(), line[0].strip()
    is_next_line = text[previous.end() : line.start()] in ("\n", "\r\n")
    if not is_next_line or before.startswith("#") or before.endswith(":"):
        return False
    return after[:1].islower() and not _ITEM_START.match(after) and not _KEY_START.match(after)


def _prose_sentences(text: str, block: TextSpan) -> Iterator[TextSpan]:
    start = block.start
    for end in _sentence_ends(text[block.start : block.end]):
        if start < block.start + end:
            yield TextSpan(start, block.start + end)
            start = block.start + end
    yield TextSpan(start, block.end)


def _sentence_ends(prose: str) -> Iterator[int]:
    import sentencex  # not above, since a model can be read on a machine without it

    # Each stand-in is one code point, as is the half of a surrogate pair that it replaces.
    readable = prose.encode(errors="replace").decode().replace("\r", " ").replace("\n", " ")
    # The language chooses only the abbreviations. Every script's full stops are known in each.
    for sentence in sentencex.get_sentence_boundaries("en", readable):
        end = sentence["end_index"]
        last = prose[end - 1 : end]
        if last.isspace():
            yield end
        elif closing := _CLOSING_MARKS.match(prose, end):  # as in "**Done.** Next"
            yield closing.end()
        elif not (last.isascii() and prose[end : end + 1].isascii()):  # unlike "math.Sqrt"
            yield end


def _trimmed(text: str, span: TextSpan) -> TextSpan:
    piece = text[span.start : span.end]
    start = span.end - len(piece.lstrip())
    return TextSpan(start, start + len(piece.strip()))


def _without_fragments(text: str, pieces: list[TextSpan]) -> list[TextSpan]:
    """An item's number joins the sentence after it, and bare punctuation the one before."""
    sentences: list[TextSpan] = []
    held_start = None
    for start, end in pieces:
        has_words = any(character.isalnum() for character in text[start:end])
        if not has_words and sentences and held_start is None:
            sentences[-1] = TextSpan(sentences[-1].start, end)
            continue
        if held_start is None:
            held_start = start
        if has_words and not _MARKER.fullmatch(text, start, end):
            sentences.append(TextSpan(held_start, end))
            held_start = None
    if held_start is not None:
        start = sentences.pop().start if sentences else held_start
        sentences.append(TextSpan(start, pieces[-1].end))
    return sentences
