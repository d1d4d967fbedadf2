"""The `metrics` and `scores` tables: each signal's worth, and its value for each answer."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from reslens.storage.records import METRICS, SCORES, table_of
from reslens.tasks.analysis.classifier import Answers
from reslens.tasks.analysis.groups import Bootstrap, bootstrap_of
from reslens.tasks.analysis.ranking import Ranking
from reslens.tasks.analysis.results import Bools, Floats, Ints, Reliability
from reslens.tasks.analysis.signals import CLASSIFIERS, MEANINGS, MEASURES, SIGNALS
from reslens.tasks.analysis.traces import Traces

RELIABILITY_BINS = 10


def scores_table(example_ids: Ints, scores: dict[str, Floats]) -> pa.Table:
    values = np.array(list(scores.values()))
    signal, answer = np.nonzero(~np.isnan(values))
    names = pa.array(list(scores)).take(signal)
    return pa.table([example_ids[answer], names, values[signal, answer]], schema=SCORES)


def metrics_table(
    answers: Answers, scores: dict[str, Floats], bootstrap: Bootstrap | None
) -> pa.Table:
    """A row for each signal, and for each layer where it has one. `bootstrap` is of all labels."""
    if not answers.labelled.any():
        return METRICS.empty_table()
    one_pass = _one_pass(answers.traces)

    def row(name: str, layer: int | None, score: Floats | None) -> dict[str, Any]:
        known = answers.labelled if score is None else answers.labelled & ~np.isnan(score)
        wrong = answers.wrong[known]
        found = {
            "signal": name,
            "layer": layer,
            "n_correct": (~wrong).sum(),
            "n_wrong": wrong.sum(),
        }
        if name in MEANINGS and known.any():
            extra = SIGNALS[name].extra_tokens if name in SIGNALS else None
            found["cost"] = (one_pass + (extra(answers.traces) if extra else 0))[known].mean()
        # A signal that some answers lack is measured on the others.
        whole = len(wrong) == answers.labelled.sum()
        resamples = bootstrap if whole else bootstrap_of(wrong, answers.groups[known])
        if score is None or resamples is None:
            return found
        return found | _measured(score[known], resamples, name in (*CLASSIFIERS, "detector"))

    return table_of(METRICS, (row(*each) for each in _listed(answers, scores)))


def _listed(
    answers: Answers, scores: dict[str, Floats]
) -> Iterator[tuple[str, int | None, Floats | None]]:
    traces = answers.traces
    by_layer = [column for column, measure in MEASURES.items() if measure.meaning]
    for column in by_layer:
        if traces.has(f"layers.{column}"):
            for layer, score in enumerate(traces.mean(traces.by_layer(column)).T):
                yield column, layer, score
    one_token = traces.rows.tokens.num_rows == len(traces)
    idle = {name for name, signal in SIGNALS.items() if one_token and signal.many_tokens}
    # With too few answers to fit it, a classifier's row holds the counts alone.
    supported = [name for name, classifier in CLASSIFIERS.items() if answers.supports(classifier)]
    for name in dict.fromkeys([*scores, *supported]):
        if name not in idle and name not in by_layer:
            yield name, None, scores.get(name)


def _one_pass(traces: Traces) -> Floats:
    """(answer,) the tokens of its prompt, and its own or those of all its choices."""
    choices = traces.rows.choices
    offered = np.bincount(traces.place_of(choices), choices["n_tokens"].to_numpy(), len(traces))
    return np.asarray(traces.prompt_tokens + np.fmax(traces.by_answer("n_tokens"), offered))


def _measured(score: Floats, bootstrap: Bootstrap, is_probability: bool) -> dict[str, Any]:
    ranking = Ranking.of(bootstrap.wrong, score)
    low, high = bootstrap.interval(bootstrap.aucs(score, ranking))
    found = {name: getattr(ranking, name) for name in ("auc", "auprc", "aurc", "prr")}
    if is_probability:
        calibration = reliability(bootstrap.wrong, score)
        found |= {"brier": calibration.brier, "ece": calibration.ece}
    return found | {"auc_low": low, "auc_high": high}


def reliability(wrong: Bools, probability: Floats) -> Reliability:
    """In bins of equal width."""
    bins = np.minimum((probability * RELIABILITY_BINS).astype(np.int64), RELIABILITY_BINS - 1)
    _, index, count = np.unique(bins, return_inverse=True, return_counts=True)
    predicted, observed = np.bincount(index, probability) / count, np.bincount(index, wrong) / count
    brier, ece = np.mean((probability - wrong) ** 2), np.abs(predicted - observed) @ count
    return Reliability(predicted, observed, count, float(brier), float(ece / len(wrong)))
