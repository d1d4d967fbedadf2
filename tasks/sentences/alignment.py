"""Where an answer's tokens lie in its text, and which sentence each belongs to."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from reslens.tasks.sentences.markdown import split_answer
from reslens.tasks.sentences.splitting import TextSpan, split_sentences

# The version of the rule that splits answers and judges their sentences. Rule 1 knows neither
# citation marks nor claims. It stays, since the detectors that were fitted under it rest on it.
SENTENCE_RULE = 2


class Sentence(NamedTuple):
    start_char: int
    end_char: int
    first_position: int
    n_tokens: int


def token_spans(pieces: Sequence[str], text: str) -> list[TextSpan]:
    """`pieces` spell `text`, perhaps with white space or an end of turn around it."""
    spelled = "".join(pieces)
    bounds = list(accumulate(map(len, pieces), initial=0))
    core = text.strip()
    if core in spelled:
        shift = text.index(core) - spelled.index(core)
        bounds = [min(max(bound + shift, 0), len(text)) for bound in bounds]
    else:
        bounds = _matched_bounds(bounds, spelled, text)
    return [TextSpan(start, end) for start, end in pairwise(bounds)]


def _matched_bounds(bounds: list[int], spelled: str, text: str) -> list[int]:
    """For a tokenizer that normalises, as one that composes accents does."""
    edits = SequenceMatcher(None, spelled, text).get_opcodes()
    starts = [spelled_start for _, spelled_start, *_ in edits]
    matched = []
    for bound in bounds:
        _, spelled_start, spelled_end, start, end = edits[bisect_right(starts, bound) - 1]
        matched.append(end if bound >= spelled_end else min(start + bound - spelled_start, end))
    return matched


def sentences_with_tokens(
    pieces: Sequence[str], text: str, rule: int = SENTENCE_RULE
) -> list[Sentence]:
    """Every token has one sentence, and white space goes with the sentence before it.

    A sentence in which no token ends is joined to the next.
    """
    split = split_answer if rule > 1 else split_sentences
    spans = split(text) or [TextSpan(0, len(text))]
    starts = [span.start for span in spans]
    # A token that holds only a character's first bytes is empty, and goes with that character.
    ends = [max(token.end, token.start + 1) for token in token_spans(pieces, text)]
    sentence_of_token = [max(0, bisect_left(starts, end) - 1) for end in ends]
    sentences = []
    first_span, first_position = 0, 0
    for last_span, tokens in groupby(sentence_of_token):
        n_tokens = len(list(tokens))
        start, end = spans[first_span].start, spans[last_span].end
        sentences.append(Sentence(start, end, first_position, n_tokens))
        first_span, first_position = last_span + 1, first_position + n_tokens
    return sentences
