"""The features of sentences that need no language model: their claims against their contexts.

The question is no part of the context here, so a claim gains nothing by repeating it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from reslens.tasks.sentences.claims import statement_in
from reslens.tasks.sentences.overlap import Mismatch, Novelty, Vocabulary
from reslens.tasks.stats.arrays import Bools, Floats

CERTAIN = 30.0  # as log-odds
_LEAST_PROBABILITY = 1e-4


class _Wording(NamedTuple):
    measures: Floats  # (sentence, measure) those of `Novelty` and then of `Mismatch`
    words: list[list[str]]


@dataclass(frozen=True)
class Claims:
    sentences: pa.Table  # rows of the table `sentences`
    contexts: Sequence[str | None]  # of each

    @staticmethod
    def of(sentences: pa.Table, predictions: pa.Table) -> "Claims":
        answers = predictions.select(["example_id", "context"]).to_pydict().values()
        contexts = dict(zip(*answers, strict=True))
        return Claims(sentences, list(map(contexts.get, sentences["example_id"].to_pylist())))

    @cached_property
    def claims_nothing(self) -> Bools:
        return np.array([claim == "" for claim in self.sentences["claim"].to_pylist()], bool)

    @property
    def _lacks_context(self) -> Bools:
        """Whether it makes a claim, and its context is empty."""
        claims = self.sentences["claim"].to_pylist()
        pairs = zip(claims, self.contexts, strict=True)
        return np.array([bool(claim) and not context for claim, context in pairs], bool)

    @property
    def words(self) -> list[list[str]]:
        """Of each claim, those that a detector may have a weight for."""
        return self._wording.words

    def word_score(self, weights: Mapping[str, float]) -> Floats:
        return np.array(
            [sum(weights.get(word, 0) for word in words) for words in self.words], float
        )

    def settled(self, log_odds: Floats) -> Floats:
        """What no fit decides: without a claim nothing is wrong, and without a context all is."""
        log_odds = np.where(self._lacks_context, CERTAIN, log_odds)
        return np.where(self.claims_nothing, -CERTAIN, log_odds)

    def overlap(self) -> dict[str, Floats]:
        features = {}
        names = Novelty._fields + Mismatch._fields
        for name, values in zip(names, self._wording.measures.T, strict=True):
            features[f"claim_{name}"] = np.sqrt(values)
        return features

    def entailment(self) -> dict[str, Floats]:
        """A sentence that claims nothing counts as entailed."""
        doubt, contradiction = (
            self.sentences[name].fill_null(0).to_numpy().astype(float)
            for name in ("non_entailment", "contradiction")
        )
        return {
            "claim_non_entailment": doubt,
            "claim_contradiction": contradiction,
            # Apart, a fit to invented claims alone would give contradiction no weight.
            "claim_doubt": _log_odds(doubt) + _log_odds(contradiction) / 2,
        }

    @cached_property
    def _wording(self) -> _Wording:
        claims = self.sentences["claim"].to_pylist()
        by_context: dict[str, list[int]] = {}
        for index, context in enumerate(self.contexts):
            by_context.setdefault(context or "", []).append(index)
        n_measures = len(Novelty._fields + Mismatch._fields)
        wording = _Wording(np.zeros((len(claims), n_measures)), [[] for _ in claims])
        for context, indices in by_context.items():
            vocabulary = Vocabulary(context)
            for index in indices:
                statement = statement_in(claims[index] or "")
                wording.measures[index] = vocabulary.novelty(statement) + vocabulary.mismatch(
                    statement
                )
                wording.words[index] = vocabulary.telling_words(statement)
        return wording


def _log_odds(probability: Floats) -> Floats:
    clipped = np.clip(probability, _LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    return np.asarray(np.log(clipped / (1 - clipped)))
