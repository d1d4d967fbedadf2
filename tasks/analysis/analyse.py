"""From a stored run to its statistics. The same rows always give the same numbers."""

from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import ndtri

from reslens.storage.records import StoredRun
from reslens.tasks.analysis.classifier import Answers
from reslens.tasks.analysis.groups import bootstrap_of
from reslens.tasks.analysis.metrics import metrics_table, reliability, scores_table
from reslens.tasks.analysis.ranking import Ranking
from reslens.tasks.analysis.results import (
    Analysis,
    Audit,
    Band,
    Bands,
    Bools,
    Examples,
    Floats,
    Verdict,
)
from reslens.tasks.analysis.signals import CLASSIFIERS, CONTROL, MEANINGS, Classifier, signals_of
from reslens.tasks.analysis.traces import Traces, commonness_elsewhere
from reslens.tasks.analysis.verdict import beyond_the_token, compare, obstacle, promise_kept

_UNLABELLED = "There are no labels, and no expected answers to be compared with."


def analyse(run: StoredRun, max_error: float | None = None) -> Analysis:
    """`max_error` is the promise of the detector whose detections the run holds."""
    traces = Traces.of(run.rows, run.info.n_layers)
    answers, own = Answers.of(traces), _own_scores(run, traces)
    known = answers.labelled
    wrong = answers.wrong[known]
    bootstrap = bootstrap_of(wrong, answers.groups[known])

    fitted = _out_of_fold(answers, own)
    detections = run.detections.filter(pc.field("position").is_null())
    if len(detections):
        fitted["detector"] = traces.spread(detections, "error_probability")
    probabilities = {name: p for name, p in fitted.items() if name in MEANINGS}
    common = commonness_elsewhere(traces, answers.groups, np.ones(len(traces), bool))
    scores = signals_of(traces) | {"token_commonness": common} | probabilities | own

    def judged(richer: str, what: str, control: str = "control") -> Verdict:
        if len(traces) and not len(wrong):
            return Verdict("unlabelled", f"No verdict on the {what}. {_UNLABELLED}")
        if verdict := obstacle(wrong, answers.groups[known], what, control in fitted):
            return verdict
        assert bootstrap is not None
        verdict = compare(fitted[control][known], fitted[richer][known], bootstrap, what)
        return beyond_the_token(verdict, answers, what)

    drawn = {name: scores[name][known] for name in ("cross_entropy", *probabilities)}
    drawn = {
        name: score for name, score in drawn.items() if bootstrap and not np.isnan(score).any()
    }
    rankings = {name: Ranking.of(wrong, score) for name, score in drawn.items()}
    promise = None
    if len(detections) and len(wrong):
        auc = rankings["detector"].auc if "detector" in rankings else None
        promise = promise_kept(wrong, traces.spread(detections, "flagged")[known], auc, max_error)
    return Analysis(
        n_layers=run.info.n_layers,
        scored=run.rows.predictions.num_rows,
        skipped=run.rows.skipped.num_rows,
        labels=Counter(run.rows.predictions["correct"].to_pylist()),
        metrics=metrics_table(answers, scores, bootstrap),
        scores=scores_table(traces.example_ids, scores),
        examples=Examples(
            example_id=traces.example_ids,
            labelled=known,
            wrong=answers.wrong,
            final_score=scores["cross_entropy"],
            settling_depth=scores["settling_depth"],
            baseline=fitted.get("baseline"),
            trajectory=fitted.get("trajectory"),
            scores=scores,
        ),
        emitted=_bands(traces.mean(traces.by_layer("cross_entropy")), answers),
        expected=_bands(traces.by_layer("expected_cross_entropy")[traces.starts], answers),
        roc={name: ranking.roc() for name, ranking in rankings.items()},
        risk_coverage={name: ranking.risk_coverage() for name, ranking in rankings.items()},
        reliability={name: reliability(wrong, p) for name, p in drawn.items() if name in fitted},
        verdict=judged("control+trajectory", "layers"),
        baseline_verdict=judged("trajectory", "layers", "baseline"),
        probe_verdict=judged("control+probe", "hidden states") if answers.states else None,
        evaluated={name: judged(f"control with {name}", "scores") for name in own},
        promise=promise,
        audit=_audit(run.rows.predictions),
        auc_note=_auc_note(answers),
        interval_note=bootstrap.note() if bootstrap else None,
    )


def _own_scores(run: StoredRun, traces: Traces) -> dict[str, Floats]:
    """What `reslens evaluate` stored."""
    names = sorted(set(run.scores["signal"].unique().to_pylist()) - set(MEANINGS))
    return {n: traces.spread(run.scores.filter(pc.field("signal") == n), "value") for n in names}


def _out_of_fold(answers: Answers, own: dict[str, Floats]) -> dict[str, Floats]:
    """The probabilities of each classifier that the answers can support."""
    known = answers.labelled
    if obstacle(answers.wrong[known], answers.groups[known], "", has_control=True):
        return {}
    features, classifiers = dict(answers.features), dict(CLASSIFIERS)
    for name, score in own.items():
        features[f"own {name}"] = {f"own {name}": _normal_scores(score)}
        classifiers[f"control with {name}"] = Classifier("", CONTROL, (f"own {name}",))
    supported = {name: each for name, each in classifiers.items() if answers.supports(each)}
    return replace(answers, features=features).out_of_fold(known, supported)


def _normal_scores(score: Floats) -> Floats:
    """Only the order is kept, so that a score is judged the same on any scale."""
    given = np.sort(score[~np.isnan(score)])
    rank = (np.searchsorted(given, score, "left") + np.searchsorted(given, score, "right")) / 2
    return np.asarray(ndtri(np.where(np.isnan(score), 0.5, rank / len(given))))


def _bands(cross_entropy: Floats, answers: Answers) -> Bands:
    known, wrong = np.isfinite(cross_entropy).all(axis=1), answers.wrong

    def band(chosen: Bools) -> Band | None:
        if not chosen.any():
            return None
        low, median, high = np.quantile(cross_entropy[chosen], [0.25, 0.5, 0.75], axis=0)
        return Band(low, median, high, int(chosen.sum()))

    classes = (answers.labelled & ~wrong, wrong, ~answers.labelled)
    return Bands(*(band(known & chosen) for chosen in classes))


def _auc_note(answers: Answers) -> str | None:
    wrong = answers.wrong[answers.labelled]
    if len(answers.wrong) == 0:
        return "No example was scored."
    if len(wrong) == 0:
        return _UNLABELLED
    if wrong.any() and not wrong.all():
        return None
    kind = "wrong" if wrong.any() else "correct"
    return f"Every answer is {kind}, and an AUC needs both correct and wrong ones."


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
