"""The parts of a context that bear on a sentence, found by the words that they share."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from reslens.tasks.sentences.splitting import TextSpan, split_sentences
from reslens.tasks.sentences.words import content_stems, without_item_number, words_of

MAX_PART_CHARACTERS = 500  # three of them and a claim fit an entailment model's 512 tokens
PREMISE_PARTS = 3
_LOST_SPACE = re.compile(r"(?<=\w[a-z\d)][.!?])(?=[A-Z][a-z]*[ ,])")  # common in text from the web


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

    def evidence(self, sentence: str) -> TextSpan | None:
        """The part that shares most with a sentence. None if no part shares a content word."""
        cover = self._cover(_claim_stems(sentence))
        return self.spans[cover[0]] if cover else None

    def premise(self, sentence: str) -> str:
        """The parts that together cover most of a sentence's words, in the context's order.

        Where none shares a word, it is the context's opening.
        """
        cover = self._cover(_claim_stems(sentence))
        spans = [self.spans[part] for part in sorted(cover)] or self.spans[:PREMISE_PARTS]
        return " ".join(self._text(span) for span in spans)

    def coverage(self, stems: set[str]) -> tuple[int, int]:
        """How many of these stems are in the evidence, and how many in the premise."""
        shared = [self._stems[part] & stems for part in self._cover(stems)]
        return (len(shared[0]), len(set().union(*shared))) if shared else (0, 0)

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
