"""Which of a question's answers mean the same, without a model.

Each text gets a key, and equal keys are one meaning. So the order of the texts does not matter,
and the time is in proportion to their number.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from reslens.tasks.grading.text import Word, content_words

Words = tuple[Word, ...]

_COPULAS = {"is", "are", "was", "were", "its", "thats"}  # the last two have lost an apostrophe
_NEGATIONS = {"not", "no", "never", "neither", "nor", "dont", "doesnt", "isnt", "wrong", "false"}
_NEGATIONS |= {"didnt", "wasnt", "arent", "cannot", "cant", "incorrect", "untrue", "unlikely"}
# The words of "It is", "The correct answer is", "I think that was" and their like.
_STOCK_WORDS = _COPULAS | {"it", "that", "this", "they", "he", "she", "i", "think", "believe"}
_STOCK_WORDS |= {"answer", "correct", "right", "final", "my", "so"}


class Meaning(NamedTuple):
    cluster: int
    agrees: bool  # with the run's own answer
    similarity: float


def meanings_by_key(answer_key: Hashable, sample_keys: Sequence[Hashable]) -> list[Meaning]:
    """Clusters are numbered as they first occur."""
    clusters = {key: number for number, key in enumerate(dict.fromkeys(sample_keys))}
    return [
        Meaning(clusters[key], key == answer_key, float(key == answer_key)) for key in sample_keys
    ]


def text_keys(texts: Sequence[str]) -> list[Hashable]:
    """Their words, as `--match text` reads them.

    "The capital is Paris" and "Paris is the capital" take the key of "Paris", if that is among the
    texts. "John Adams" does not take that of "John", nor "not Paris" that of "Paris".
    """
    wordings = [_without_stock_opening(content_words(text)) for text in texts]
    known = set(wordings)
    return [
        _named_answer(words, known) or text.strip()
        for text, words in zip(texts, wordings, strict=True)
    ]


def _sides_of_copula(words: Words) -> tuple[Words, Words] | None:
    for place, word in enumerate(words):
        if word in _COPULAS:
            return words[:place], words[place + 1 :]
    return None


def _without_stock_opening(words: Words) -> Words:
    sides = _sides_of_copula(words)
    if sides is None:
        return words
    before, after = sides
    return after if after and _STOCK_WORDS.issuperset(before) else words


def _named_answer(words: Words, known: set[Words]) -> Words:
    """The side of an affirming sentence that is an answer by itself, or else all its words."""
    sides = _sides_of_copula(words)
    if sides is None or not _NEGATIONS.isdisjoint(words):
        return words
    named = [side for side in sides if side and side in known]
    return named[0] if len(named) == 1 else words
