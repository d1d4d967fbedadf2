"""One fitted classifier as plain numbers, applied to answers or to sentences with numpy alone."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np

from reslens.core.errors import InputError
from reslens.storage.records import Rows, matrix_of
from reslens.tasks.classify.features import Features, commonness, features_of
from reslens.tasks.signals.claim_features import Claims
from reslens.tasks.signals.traces import Traces
from reslens.tasks.stats.arrays import Floats
from reslens.tasks.stats.linear import Logistic, Probe, Vectors, project

NEEDS_STATES = (
    "the detector reads hidden states, which only `reslens run --probe` stores; add --probe, with "
    "the same --probe-layers, or calibrate on a run without it"
)
_NEEDS_ATTENTION = "the detector reads attention to a context, which this run did not store"
_NEEDS_EMBEDDINGS = (
    "the detector reads the embeddings of the emitted tokens, which this run did not store; "
    "run it anew, into another --db"
)


@dataclass(frozen=True, eq=False)
class Scorer:
    features: tuple[str, ...]  # what `logistic` weighs
    logistic: Logistic
    token_counts: dict[int, int] = field(default_factory=dict)  # by id
    token_error_rates: dict[int, float] = field(default_factory=dict)
    state_probes: dict[int, Probe] = field(default_factory=dict)  # by layer
    embedding_probe: Probe | None = None
    attention_probe: Probe | None = None
    word_weights: dict[str, float] = field(default_factory=dict)  # as `Claims.words` has them

    def log_odds(self, traces: Traces, given: Features | None = None) -> Floats:
        """(unit,) of being wrong. `given` are features that the traces alone cannot give."""
        features = self._learned_features(traces) | (given or {})
        if not features.keys() >= set(self.features):
            for feature_set in features_of(traces).values():
                features |= feature_set
        return self._weighed(features)

    def log_odds_of_claims(self, claims: Claims) -> Floats:
        """The same without a language model's rows, for a scorer that `reads_only_claims`."""
        word_score = {"claim_word_score": claims.word_score(self.word_weights)}
        return self._weighed({**claims.overlap(), **claims.entailment(), **word_score})

    @property
    def reads_only_claims(self) -> bool:
        return all(name.startswith("claim_") for name in self.features)

    def _weighed(self, features: Features) -> Floats:
        for name in self.features:
            if name not in features:
                raise InputError(f"the detector reads {name}, which this run did not store")
        inputs = np.array([features[name] for name in self.features], np.float64).T
        return self.logistic.log_odds(inputs)

    def _learned_features(self, traces: Traces) -> Features:
        rates = [self.token_error_rates.get(id_, 0) for id_ in traces.integers("token_id").tolist()]
        features: Features = {
            "token_commonness": commonness(traces, self.token_counts).astype(np.float32),
            "token_error_rate": traces.mean(np.array(rates, np.float64)),
        }
        if "claim_word_score" in self.features and traces.claims:
            features["claim_word_score"] = traces.claims.word_score(self.word_weights)
        states = traces.states() if self.state_probes else {}
        for layer, probe in self.state_probes.items():
            features[f"probe@{layer}"] = _output(probe, states.get(layer), NEEDS_STATES)
        if self.attention_probe:
            shares = traces.attention()
            features["attention_probe"] = _output(self.attention_probe, shares, _NEEDS_ATTENTION)
        if self.embedding_probe:
            features["embedding_probe"] = _output_on_embeddings(self.embedding_probe, traces)
        return features


def _output(probe: Probe, vectors: Vectors | None, refusal: str) -> Floats:
    if vectors is None or vectors.shape[1] != len(probe.weights):
        raise InputError(refusal)
    return project(vectors, probe.weights) + probe.offset


def _output_on_embeddings(probe: Probe, traces: Traces) -> Floats:
    """A probe is linear, so its output on a unit's mean embedding is its mean over the tokens."""
    stored = traces.rows.embeddings
    token_ids, index_of_token = np.unique(traces.integers("token_id"), return_inverse=True)
    _, rows, _ = np.intersect1d(stored["token_id"].to_numpy(), token_ids, return_indices=True)
    embeddings = matrix_of(stored["embedding"])[rows] if len(rows) == len(token_ids) else None
    return traces.mean(_output(probe, embeddings, _NEEDS_EMBEDDINGS)[index_of_token])


def names_by_set(n_layers: int) -> dict[str, set[str]]:
    """Of the features that depend on no training set."""
    # Traces without rows count as having every column, and so name every feature.
    answers = Traces.of(Rows(), n_layers)
    names: dict[str, set[str]] = {}
    for traces in (answers, answers.sentence_by_sentence()):
        for feature_set, features in features_of(traces).items():
            names.setdefault(feature_set, set()).update(features)
    return names


def sets_read(features: Collection[str], n_layers: int) -> set[str]:
    """The sets that these features come from, with "probe" for any on hidden states."""
    sets = {name for name, of_set in names_by_set(n_layers).items() if of_set & set(features)}
    if any(name.startswith("probe@") for name in features):
        sets.add("probe")
    return sets
