"""The parts of a context that bear on a sentence, found by the words that they share."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reslens.tasks.sentences.markdown import with_named_columns
from reslens.tasks.sentences.splitting import TextSpan, split_sentences
from reslens.tasks.sentences.words import content_stems, without_item_number, words_of

MAX_PART_CHARACTERS = 500  # three of them and a claim fit an entailment model's 512 tokens
PREMISE_PARTS = 3
WINDOW_BYTES = 1_400  # about 300 tokens, in any script
MAX_CONTEXT_CHARACTERS = 1_000_000
CONTEXT_TOO_LONG = f"the context has over {MAX_CONTEXT_CHARACTERS:,} characters"
_LOST_SPACE = re.compile(r"(?<=\w[a-z\d)][.!?])(?=[A-Z][a-z]*[ ,])")  # common in text from the web


class Evidence(NamedTuple):
    text: str
    start: int  # in the context, in code points
    end: int


class ContextParts:
    """A context as its sentences, or an object's lines. Build it once for all its answers."""

    def __init__(self, context: str) -> None:
        self._context = context
        self.spans = list(_parts(context))
        self._stems = [set(content_stems(words_of(self._text(span)))) for span in self.spans]
        self._parts_with: dict[str, list[int]] = defaultdict(list)
        for part, stems in enumerate(self._stems):
            for stem in stems:
                self._parts_with[stem].append(part)

    def passage(self, closest: Sequence[int]) -> Evidence | None:
        """The first of these parts, together with the others that stand next to it."""
        if not closest:
            return None
        first = last = closest[0]
        for part in closest[1:]:
            low, high = min(first, part), max(last, part)
            is_short = self.spans[high].end - self.spans[low].start <= MAX_PART_CHARACTERS
            if is_short and high - low == last - first + 1:
                first, last = low, high
        span = TextSpan(self.spans[first].start, self.spans[last].end)
        return Evidence(self._text(span), *span)

    def premise(self, sentence: str) -> str:
        """The parts that together cover most of a sentence's words, in the context's order.

        Where none shares a word, it is the context's opening.
        """
        cover = self._cover(_claim_stems(sentence))
        spans = [self.spans[part] for part in sorted(cover)] or self.spans[:PREMISE_PARTS]
        return " ".join(self._text(span) for span in spans)

    def closest(self, claim: str) -> list[int]:
        """The few parts that together cover most of a claim's words, the best first."""
        return self._cover(_claim_stems(claim))

    def window(self, claim: str, question: str = "", n_bytes: int = WINDOW_BYTES) -> list[int]:
        """The closest parts, and then as many as fit of the others, the most relevant first.

        A part is relevant by the rare words that it shares with the claim, and less so by those
        of the question and by its neighbours: they tell what its pronouns stand for.
        """
        own = self._relevance(claim) + self._relevance(question) / 4
        padded = np.pad(own, 1)
        relevance = own + np.maximum(padded[:-2] / 3, padded[2:] / 2)
        by_relevance = np.argsort(-relevance, kind="stable")[:n_bytes].tolist()
        window: list[int] = []
        for part in dict.fromkeys([*self.closest(claim), *by_relevance]):
            size = len(self._readable[part].encode()) + 1
            if size <= n_bytes or not window:
                window.append(part)
                n_bytes -= size
        return window

    def joined(self, parts: Sequence[int]) -> str:
        """In the context's order, and with its line breaks."""
        in_order = sorted(parts)
        pieces = [self._readable[part] for part in in_order[:1]]
        for before, part in pairwise(in_order):
            gap = self._context.find("\n", self.spans[before].end, self.spans[part].start)
            pieces += ["\n" if gap >= 0 else " ", self._readable[part]]
        return "".join(pieces)

    def coverage(self, stems: set[str]) -> tuple[int, int]:
        """How many of these stems are in the evidence, and how many in the premise."""
        shared = [self._stems[part] & stems for part in self._cover(stems)]
        return (len(shared[0]), len(set().union(*shared))) if shared else (0, 0)

    @cached_property
    def _readable(self) -> list[str]:
        """Each part by itself, where a table's row needs its header."""
        return with_named_columns(self._context, self.spans)

    def _relevance(self, text: str) -> NDArray[np.float64]:
        relevance = np.zeros(len(self.spans))
        for stem in sorted(_claim_stems(text) & self._parts_with.keys()):
            parts = self._parts_with[stem]
            relevance[parts] += math.log(1 + len(self.spans) / len(parts))
        return relevance

    def _cover(self, stems: set[str]) -> list[int]:
        """Each part in turn is the one that adds most. A word counts more, the rarer it is."""
        cover: list[int] = []
        left = stems & self._parts_with.keys()
        while left and len(cover) < PREMISE_PARTS:
            gains: dict[int, float] = defaultdict(float)
            for stem in sorted(left):  # so that the sums do not depend on a set's order
                parts = self._parts_with[stem]
                rarity = math.log(1 + len(self.spans) / len(parts))
                for part in parts:
                    gains[part] += rarity
            best = max(gains, key=lambda part: (gains[part], -len(self._stems[part]), -part))
            cover.append(best)
            left -= self._stems[best]
        return cover

    def _text(self, span: TextSpan) -> str:
        return self._context[span.start : span.end]


def _sentences(context: str) -> Iterator[tuple[int, int]]:
    for start, end in split_sentences(context):
        cuts = [gap.start() for gap in _LOST_SPACE.finditer(context, start + 1, end)]
        yield from pairwise([start, *cuts, end])


def _claim_stems(sentence: str) -> set[str]:
    return set(content_stems(words_of(without_item_number(sentence))))


def _parts(context: str) -> Iterator[TextSpan]:
    """Its sentences, with a very long one cut between words."""
    for start, end in _sentences(context):
        while end - start > MAX_PART_CHARACTERS:
            cut = context.rfind(" ", start + MAX_PART_CHARACTERS // 2, start + MAX_PART_CHARACTERS)
            if cut < 0:
                cut = start + MAX_PART_CHARACTERS
            yield TextSpan(start, cut)
            start = cut
            while context[start].isspace():
                start += 1
        yield TextSpan(start, end)
