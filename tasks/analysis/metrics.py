"""The `metrics` and `scores` tables: each signal's worth, and its value for each unit."""

import math
from collections.abc import Collection
from dataclasses import asdict, replace

import numpy as np
import pyarrow as pa

from reslens.storage.records import METRICS, SCORES, SENTENCE_SCORES, table_of
from reslens.storage.run_summary import RunSummary
from reslens.tasks.analysis.results import MEANINGS, MetricsRow, Reliability
from reslens.tasks.classify.classifiers import CLASSIFIERS
from reslens.tasks.classify.units import Units
from reslens.tasks.signals.signals import MEASURES, SIGNALS
from reslens.tasks.signals.traces import Traces
from reslens.tasks.stats.arrays import Bools, Floats
from reslens.tasks.stats.bootstrap import Bootstrap, bootstrap_of
from reslens.tasks.stats.ranking import Ranking

RELIABILITY_BINS = 10
PROBABILITIES = (*CLASSIFIERS, "detector")  # the signals that are probabilities of error
_PASSES_OF_CONTROL = ("negative_context_gain", "non_entailment")  # the signals that they give


class Assessor:
    """Measures scores against labels. A score that some units lack is measured on the rest."""

    def __init__(self, units: Units, summary: RunSummary) -> None:
        """The run's `summary` names its detectors, and the user's scores of known cost."""
        self._probabilities = {*PROBABILITIES, *summary.detector_signals}
        self._units = units
        self._one_pass_scores = summary.one_pass_scores
        self._one_pass = _tokens_of_one_pass(units.traces)
        self.bootstrap = self._bootstrap_of(units.labelled)

    def table(self, scores: dict[str, Floats]) -> pa.Table:
        """A row for each signal, and for each layer where it has one."""
        units, traces = self._units, self._units.traces
        if not units.labelled.any():
            return METRICS.empty_table()
        rows = []
        by_layer = [column for column, measure in MEASURES.items() if measure.meaning]
        for column in by_layer:
            if traces.has(f"layers.{column}"):
                at_layers = traces.mean(traces.at_layers_read(column)).T
                for layer, score in zip(traces.layers_read, at_layers, strict=True):
                    rows.append(self.row(column, score, layer))
            elif column in scores:
                rows.append(self.row(column, scores[column], traces.n_layers))
        one_token_each = traces.rows.tokens.num_rows == len(traces)
        for name, score in scores.items():
            says_nothing_new = one_token_each and name in SIGNALS and SIGNALS[name].many_tokens
            if not says_nothing_new and name not in by_layer:
                rows.append(self.row(name, score))
        # With too few units to fit it, a classifier's row holds the counts alone.
        for name, classifier in CLASSIFIERS.items():
            if name not in scores and units.supports(classifier):
                rows.append(self._counts(name, None, units.labelled))
        return table_of(METRICS, map(asdict, rows))

    def row(self, name: str, score: Floats, layer: int | None = None) -> MetricsRow:
        measured = self._measured(score)
        row = self._counts(name, layer, measured)
        lacks_none = measured.sum() == self._units.labelled.sum()
        bootstrap = self.bootstrap if lacks_none else self._bootstrap_of(measured)
        if bootstrap is None:
            return row
        ranking = Ranking.of(bootstrap.wrong, score[measured])
        auc, low, high = bootstrap.estimate(ranking.auc, bootstrap.aucs(ranking))
        row = replace(row, auc=auc, auc_low=low, auc_high=high)
        if name in self._probabilities:
            calibration = reliability(bootstrap.wrong, score[measured])
            row = replace(row, brier=calibration.brier, ece=calibration.ece)
        return replace(row, auprc=ranking.auprc, aurc=ranking.aurc, prr=ranking.prr)

    def rankings(self, scores: dict[str, Floats], names: Collection[str]) -> dict[str, Ranking]:
        return {name: Ranking.of(*pair) for name, pair in self._with_labels(scores, names).items()}

    def reliabilities(self, scores: dict[str, Floats]) -> dict[str, Reliability]:
        with_labels = self._with_labels(scores, PROBABILITIES)
        return {name: reliability(*pair) for name, pair in with_labels.items()}

    def _with_labels(
        self, scores: dict[str, Floats], names: Collection[str]
    ) -> dict[str, tuple[Bools, Floats]]:
        """Which are wrong, and their scores, for the named signals that have both classes."""
        pairs = {}
        for name, score in scores.items():
            measured = self._measured(score)
            wrong = self._units.wrong[measured]
            if name in names and wrong.any() and not wrong.all():
                pairs[name] = wrong, score[measured]
        return pairs

    def _measured(self, score: Floats) -> Bools:
        return self._units.labelled & ~np.isnan(score)

    def _bootstrap_of(self, measured: Bools) -> Bootstrap | None:
        return bootstrap_of(self._units.wrong[measured], self._units.groups[measured])

    def _counts(self, name: str, layer: int | None, measured: Bools) -> MetricsRow:
        wrong = self._units.wrong[measured]
        return MetricsRow(
            signal=name,
            layer=layer,
            n_correct=int((~wrong).sum()),
            n_wrong=int(wrong.sum()),
            cost=self._cost(name, measured) if measured.any() else None,
        )

    def _cost(self, name: str, measured: Bools) -> float | None:
        """None where it is unknown, and for sentences, which share their answer's pass."""
        traces = self._units.traces
        if traces.sentences is not None or not (name in MEANINGS or name in self._one_pass_scores):
            return None
        further = [signal for signal in SIGNALS.values() if signal.extra_tokens]
        if name == "detector" and any(signal.applies_to(traces) for signal in further):
            return None  # a run does not store which of its further passes the detector reads
        if name in CLASSIFIERS and "without_context" in CLASSIFIERS[name].feature_sets:
            signals = [
                signal for signal in _PASSES_OF_CONTROL if SIGNALS[signal].applies_to(traces)
            ]
        else:
            signals = [name] if name in SIGNALS else []
        tokens = self._one_pass
        for signal in signals:
            if extra_tokens := SIGNALS[signal].extra_tokens:
                tokens = tokens + extra_tokens(traces)
        cost = float(tokens[measured].mean())
        return None if math.isnan(cost) else cost


def _tokens_of_one_pass(traces: Traces) -> Floats:
    """(answer,) the tokens of its prompt, and its own or those of all its choices."""
    choices = traces.rows.choices
    of_choices = np.bincount(
        traces.answer_of_row(choices), choices["n_tokens"].to_numpy(), minlength=len(traces)
    )
    return np.asarray(traces.prompt_tokens + np.fmax(traces.by_answer("n_tokens"), of_choices))


def scores_table(traces: Traces, scores: dict[str, Floats]) -> pa.Table:
    """Rows of `scores`, or of `sentence_scores` for sentences."""
    values = np.array(list(scores.values()))  # (signal, unit)
    signal, unit = np.nonzero(~np.isnan(values))
    names = pa.array(list(scores)).take(signal)
    if traces.sentences is None:
        return pa.table([traces.example_ids[unit], names, values[signal, unit]], schema=SCORES)
    keys = traces.sentences.select(["example_id", "sentence"]).take(unit).columns
    return pa.table([*keys, names, values[signal, unit]], schema=SENTENCE_SCORES).drop_null()


def reliability(wrong: Bools, probability: Floats) -> Reliability:
    """In bins of equal width."""
    bins = np.minimum((probability * RELIABILITY_BINS).astype(np.int64), RELIABILITY_BINS - 1)
    _, bin_index, count = np.unique(bins, return_inverse=True, return_counts=True)
    predicted = np.bincount(bin_index, probability) / count
    observed = np.bincount(bin_index, wrong) / count
    brier = np.mean((probability - wrong) ** 2)
    ece = np.abs(predicted - observed) @ count / len(wrong)
    return Reliability(predicted, observed, count, float(brier), float(ece))
