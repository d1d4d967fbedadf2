"""From the log-odds of sentences and answers to their probabilities and flags."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from reslens.storage.records import DETECTIONS, SENTENCE_DETECTIONS
from reslens.tasks.signals.claim_features import CERTAIN
from reslens.tasks.stats.arrays import Floats, Ints
from reslens.tasks.stats.linear import probability_of


class Detections(NamedTuple):
    answers: pa.Table  # records.DETECTIONS, with a null position
    sentences: pa.Table  # records.SENTENCE_DETECTIONS


@dataclass(frozen=True)
class ScoredSentences:
    example_ids: Ints  # (sentence,)
    numbers: pa.ChunkedArray  # in its answer; null for an answer without any, which counts as one
    log_odds: Floats
    claim_probability: Floats  # of one that was passed over as claiming nothing; otherwise 0

    @staticmethod
    def of(example_ids: Ints, sentences: pa.Table, log_odds: Floats) -> "ScoredSentences":
        claim_probability = sentences["claim_probability"].fill_null(0).to_numpy().astype(float)
        return ScoredSentences(example_ids, sentences["sentence"], log_odds, claim_probability)

    @property
    def answer(self) -> Ints:
        """(sentence,) its answer's index, in the order of their ids."""
        return np.unique(self.example_ids, return_inverse=True)[1]

    @property
    def worst(self) -> Floats:
        """(answer,) the highest log-odds among its sentences."""
        return self.highest(self.log_odds)

    def probability(self, threshold: float | None) -> Floats:
        """One that was passed over has the risk that it claims something, up to the threshold."""
        unchecked = np.minimum(self.claim_probability, 1 if threshold is None else threshold)
        return np.where(self.log_odds == -CERTAIN, unchecked, probability_of(self.log_odds))

    def highest(self, values: Floats) -> Floats:
        """(sentence,) -> (answer,)"""
        highest = np.full(len(np.unique(self.example_ids)), -np.inf)
        np.maximum.at(highest, self.answer, values)
        return highest

    def with_worst_at(self, log_odds_of_answers: Floats) -> "ScoredSentences":
        """Each answer's sentences, shifted alike until the worst has the answer's log-odds.

        Those that are certain stay so.
        """
        shifted = self.log_odds + (log_odds_of_answers - self.worst)[self.answer]
        is_certain = np.abs(self.log_odds) == CERTAIN
        return replace(self, log_odds=np.where(is_certain, self.log_odds, shifted))


def answer_detections(
    example_ids: Ints,
    probability: Floats,
    threshold: float | None,
) -> pa.Table:
    position = pa.nulls(len(example_ids))
    columns = [example_ids, position, probability, _flags(probability, threshold)]
    return pa.table(columns, schema=DETECTIONS)


def by_worst_sentence(sentences: ScoredSentences, threshold: float | None) -> Detections:
    """An answer has its worst sentence's probability, and what is over the threshold is flagged."""
    probability = sentences.probability(threshold)
    example_ids = np.unique(sentences.example_ids)
    answers = answer_detections(example_ids, sentences.highest(probability), threshold)
    return Detections(answers, _table(sentences, probability, _flags(probability, threshold)))


def by_share_of_worst(
    sentences: ScoredSentences, log_odds_of_answers: Floats, threshold: float | None
) -> Detections:
    """Format 3: a flagged answer's sentences are flagged from half of its worst's probability."""
    example_ids, probability = np.unique(sentences.example_ids), probability_of(sentences.log_odds)
    answers = answer_detections(example_ids, probability_of(log_odds_of_answers), threshold)
    stands_out = probability >= sentences.highest(probability)[sentences.answer] / 2
    flagged = pc.and_(answers["flagged"].take(sentences.answer), stands_out)
    return Detections(answers, _table(sentences, probability, flagged))


def _flags(probability: Floats, threshold: float | None) -> pa.Array:
    return pa.nulls(len(probability)) if threshold is None else pa.array(probability > threshold)


def _table(sentences: ScoredSentences, probability: Floats, flagged: pa.Array) -> pa.Table:
    columns = [sentences.example_ids, sentences.numbers, probability, flagged]
    return pa.table(columns, schema=SENTENCE_DETECTIONS).filter(pc.field("sentence").is_valid())
