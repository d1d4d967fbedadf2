"""How much of a sentence is in neither its context nor its question, by words alone."""

from collections.abc import Collection, Sequence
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


class Vocabulary:
    """The words of a context and a question. Build it once for all their answers."""

    def __init__(self, context: str, question: str = "") -> None:
        texts = [words_of(context), words_of(question)]
        self._words = {*texts[0], *texts[1]}
        self._pairs = {*pairwise(texts[0]), *pairwise(texts[1])}
        self._stems = {stem(word) for word in self._words}
        self._parts = ContextParts(context)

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


def _share_and_count(items: Sequence[object], known: Collection[object]) -> tuple[float, float]:
    count = sum(item not in known for item in items)
    return count / len(items) if items else 0.0, float(count)
