"""How much of a sentence is in neither its context nor its question, by words alone."""

import re
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from reslens.tasks.sentences.evidence import ContextParts
from reslens.tasks.sentences.words import (
    content_stems,
    is_number,
    plain_form,
    stem,
    without_item_number,
    words_of,
    written_words,
)

_NEGATION = re.compile(r"\b(?:no|not|never|none|neither|nor|without|cannot|false)\b|n['’]t\b", re.I)
_KEY = re.compile(r"(?:^ *(?:- )?|[{,] )([a-z]\w{0,40}):(?: (false|no|none)\b|\s)", re.I | re.M)


class Novelty(NamedTuple):
    """Each rises with doubt. `novel_x` is a share of the sentence's x, and 0 if it has none."""

    novel_words: float
    novel_word_count: float
    novel_pairs: float  # of neighbouring words
    novel_pair_count: float
    novel_numbers: float
    novel_number_count: float
    novel_stems: float  # of content words, whatever their endings
    novel_stem_count: float
    novel_names: float  # words with a capital, after the first word
    novel_name_count: float
    outside_evidence: float  # the share of its stems that the context's closest part lacks
    outside_premise: float  # and that the closest three lack


class Mismatch(NamedTuple):
    """Between a claim and the closest three parts of its context."""

    misplaced_numbers: float  # how many of its numbers those lack, wherever else they stand
    misplaced_names: float
    negation_differs: float  # whether either it or the closest part is negated, but not both
    n_words: float


class Vocabulary:
    """The words of a context and a question. Build it once for all their answers."""

    def __init__(self, context: str, question: str = "") -> None:
        texts = [words_of(context), words_of(question)]
        self._words = {*texts[0], *texts[1]}
        self._pairs = {*pairwise(texts[0]), *pairwise(texts[1])}
        self._stems = {stem(word) for word in self._words}
        self._context, self._parts = context, ContextParts(context)

    def novelty(self, sentence: str) -> Novelty:
        written = written_words(without_item_number(sentence))
        words = [plain_form(word) for word in written]
        numbers = [word for word in words if is_number(word)]
        names = [plain_form(word) for word in written[1:] if word[0].isupper()]
        stems = content_stems(words)
        distinct = set(stems)
        in_evidence, in_premise = self._parts.coverage(distinct)
        return Novelty(
            *_share_and_count(words, self._words),
            *_share_and_count(list(pairwise(words)), self._pairs),
            *_share_and_count(numbers, self._words),
            *_share_and_count(stems, self._stems),
            *_share_and_count(content_stems(names), self._stems),
            outside_evidence=1 - in_evidence / len(distinct) if distinct else 0.0,
            outside_premise=1 - in_premise / len(distinct) if distinct else 0.0,
        )

    def mismatch(self, claim: str) -> Mismatch:
        written, closest = written_words(claim), self._parts.closest(claim)
        nearby = {stem(word) for word in words_of(self._parts.joined(closest))}
        numbers = {plain_form(word) for word in written if is_number(word)}
        names = content_stems([plain_form(word) for word in written[1:] if word[0].isupper()])
        negated = {
            bool(_NEGATION.search(text)) for text in (claim, self._parts.joined(closest[:1]))
        }
        return Mismatch(
            len(numbers - nearby), len(set(names) - nearby), len(negated) - 1, len(written)
        )

    def telling_words(self, claim: str) -> list[str]:
        """Its stems that the context lacks, and those that are keys of a record in the context.

        A key comes as "wifi:", and also as "wifi: no" if the record denies it.
        """
        stems = list(dict.fromkeys(content_stems(words_of(claim))))
        words = [word for word in stems if word not in self._stems and not is_number(word)]
        marked = (f"{word}{mark}" for word in stems for mark in (":", ": no"))
        return words + [word for word in marked if word in self._keys]

    @cached_property
    def _keys(self) -> set[str]:
        keys = set()
        for key, denial in _KEY.findall(self._context):
            stems = content_stems(words_of(key))
            keys |= {f"{word}{mark}" for word in stems for mark in (":", ": no" if denial else ":")}
        return keys


def _share_and_count(items: Sequence[object], known: Collection[object]) -> tuple[float, float]:
    count = sum(item not in known for item in items)
    return count / len(items) if items else 0.0, float(count)
