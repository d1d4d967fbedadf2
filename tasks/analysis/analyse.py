"""From a stored run to its statistics. The same rows always give the same numbers."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from reslens.storage.records import METRICS, StoredRun, table_of
from reslens.tasks.analysis.classifier import CLASSIFIERS, Answers
from reslens.tasks.analysis.groups import Bootstrap
from reslens.tasks.analysis.metrics import measured, reliability
from reslens.tasks.analysis.ranking import Ranking
from reslens.tasks.analysis.results import Analysis, Audit, Band, Bands, Bools, Examples, Floats
from reslens.tasks.analysis.signals import MEASURES, SIGNALS, settling_depth, signals_of
from reslens.tasks.analysis.traces import Traces, commonness_elsewhere
from reslens.tasks.analysis.verdict import compare, too_few

ROUGH_BELOW = 10  # groups for each class


def analyse(run: StoredRun) -> Analysis:
    traces = Traces.of(run.rows, run.info.n_layers)
    answers = Answers.of(traces)
    known = answers.labelled
    wrong, groups = answers.wrong[known], answers.groups[known]
    bootstrap = Bootstrap(wrong, groups) if wrong.any() and not wrong.all() else None

    fitted: dict[str, Floats] = {}
    if (verdict := too_few(wrong, groups)) is None:
        assert bootstrap is not None
        fitted = {name: p[known] for name, p in answers.out_of_fold(known, CLASSIFIERS).items()}
        verdict = compare(fitted["baseline"], fitted["trajectory"], bootstrap)

    emitted = traces.mean(traces.by_layer("cross_entropy"))  # (example, layer)
    final_score = emitted[known, -1]
    drawn = {"cross_entropy": final_score, **fitted} if bootstrap else {}
    rankings = {signal: Ranking.of(wrong, score) for signal, score in drawn.items()}
    rows = [
        {"signal": signal, "layer": layer} | measured(score[known], wrong, bootstrap)
        for signal, layer, score in _signals(answers)
    ]
    rows += [
        {"signal": name} | measured(fitted.get(name, np.empty(0)), wrong, bootstrap, True)
        for name in CLASSIFIERS
    ]
    return Analysis(
        n_layers=run.info.n_layers,
        scored=run.rows.predictions.num_rows,
        skipped=run.rows.skipped.num_rows,
        metrics=table_of(METRICS, rows),
        examples=Examples(
            example_id=traces.example_ids[known],
            wrong=wrong,
            final_score=final_score,
            settling_depth=settling_depth(traces)[known],
            baseline=fitted.get("baseline"),
            trajectory=fitted.get("trajectory"),
        ),
        emitted=_bands(emitted, answers),
        expected=_bands(traces.by_layer("expected_cross_entropy")[traces.starts], answers),
        roc={signal: ranking.roc() for signal, ranking in rankings.items()},
        risk_coverage={signal: ranking.risk_coverage() for signal, ranking in rankings.items()},
        reliability={signal: reliability(wrong, p) for signal, p in fitted.items()},
        verdict=verdict,
        audit=_audit(run.rows.predictions),
        auc_note=_auc_note(answers),
        interval_note=_interval_note(bootstrap) if bootstrap else None,
    )


def _signals(answers: Answers) -> Iterator[tuple[str, int | None, Floats]]:
    traces = answers.traces
    for column, measure in MEASURES.items():
        if measure.meaning and traces.has(f"layers.{column}"):
            for layer, score in enumerate(traces.mean(traces.by_layer(column)).T):
                yield column, layer, score
    for name, score in signals_of(traces).items():
        if traces.rows.tokens.num_rows > len(traces) or not SIGNALS[name].many_tokens:
            yield name, None, score
    everything = np.ones(len(traces), bool)
    yield "token_commonness", None, commonness_elsewhere(traces, answers.groups, everything)


def _bands(cross_entropy: Floats, answers: Answers) -> Bands:
    known, wrong = np.isfinite(cross_entropy).all(axis=1) & answers.labelled, answers.wrong

    def band(chosen: Bools) -> Band | None:
        if not chosen.any():
            return None
        low, median, high = np.quantile(cross_entropy[chosen], [0.25, 0.5, 0.75], axis=0)
        return Band(low, median, high, int(chosen.sum()))

    return Bands(correct=band(known & ~wrong), wrong=band(known & wrong))


def _auc_note(answers: Answers) -> str | None:
    wrong = answers.wrong[answers.labelled]
    if len(answers.wrong) == 0:
        return "No example was scored."
    if len(wrong) == 0:
        return "There are no labels, and no expected answers to be compared with."
    if wrong.any() and not wrong.all():
        return None
    kind = "wrong" if wrong.any() else "correct"
    return f"Every answer is {kind}, and an AUC needs both correct and wrong ones."


def _interval_note(bootstrap: Bootstrap) -> str | None:
    if not bootstrap.has_interval:
        return "There is no interval: all correct or all wrong answers lie in one group."
    if bootstrap.sample_size < ROUGH_BELOW:
        return (
            "The interval is rough: the correct or the wrong answers amount to only about "
            f"{bootstrap.sample_size:.0f} independent ones."
        )
    return None


def _audit(predictions: pa.Table) -> Audit:
    prompts = predictions["prompt"].to_pylist()
    occurrences = Counter(prompts)
    repeated = predictions.filter(pa.array([occurrences[p] > 1 for p in prompts], pa.bool_()))
    answers: dict[str, list[set[str]]] = defaultdict(list)
    groups: dict[str, set[str]] = defaultdict(set)
    for row in repeated.select(["prompt", "answers", "group_id"]).to_pylist():
        groups[row["prompt"]].add(row["group_id"])
        if row["answers"]:
            answers[row["prompt"]].append({answer.strip() for answer in row["answers"]})
    sizes = Counter(predictions["group_id"].to_pylist())
    return Audit(
        duplicate_prompts=len(prompts) - len(occurrences),
        conflicting_prompts=sum(not set.intersection(*accepted) for accepted in answers.values()),
        groups=len(sizes),
        largest_group=max(sizes.values(), default=0),
        prompts_across_groups=sum(len(names) > 1 for names in groups.values()),
    )
