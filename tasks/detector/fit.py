"""From scored runs to a detector, with a threshold where the data can support one."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from reslens.core.errors import InputError
from reslens.storage.records import StoredRun
from reslens.storage.run_summary import RunSummary
from reslens.tasks.analysis.metrics import Assessor
from reslens.tasks.analysis.results import MetricsRow
from reslens.tasks.classify.classifiers import Classifier
from reslens.tasks.classify.cross_validation import out_of_fold_with_sentences
from reslens.tasks.classify.features import count_tokens
from reslens.tasks.classify.training import TrainedClassifier, train
from reslens.tasks.classify.units import Units
from reslens.tasks.detector.calibration import Calibration, LeftOut
from reslens.tasks.detector.classifier_choice import (
    ON_REQUEST,
    Choice,
    choose,
    is_stored,
    validated,
)
from reslens.tasks.detector.detector import Detector
from reslens.tasks.detector.merged_runs import merged, run_of_answer
from reslens.tasks.detector.requirements import settings_in_use, settings_that_differ
from reslens.tasks.detector.scorer import Scorer, sets_read
from reslens.tasks.detector.thresholds import Goal, HeldOut, Scored
from reslens.tasks.signals.traces import Traces
from reslens.tasks.stats.arrays import Bools, Floats
from reslens.tasks.stats.ranking import Ranking

Key = TypeVar("Key", int, str)

MIN_EXAMPLES = 10  # of each class
_RATE_DECIMALS = 4  # of a token's error rate, of which a file holds thousands


def calibrate(
    runs: StoredRun | Sequence[StoredRun],
    max_error: float | None = None,
    *,
    recall: float | None = None,
    threshold: float | None = None,
    requested: Collection[str] = (),
) -> Calibration:
    """Fit a detector. For a promise, half of the groups are kept apart to pick its threshold.

    `requested` names those of "samples" and "p_true" that it may depend on.
    """
    goal = Goal(max_error, recall, threshold)
    runs = [runs] if isinstance(runs, StoredRun) else runs
    run = merged(runs)
    answers = Units.of_answers(Traces.of_run(run.info, run.rows))
    _check(runs, answers, requested)

    rng = np.random.default_rng(0)
    fit, held_out = None, None
    if goal.is_promise:
        half = answers.labelled & _half_of_the_groups(answers, rng)
        fit, held_out = _learn_then_test(answers, half, goal, requested, rng)
    if fit and held_out:
        choice, trained = fit
        training, threshold = half, held_out.threshold
        measured = validated(answers, choice.chosen)
    else:
        choice, training = choose(answers, requested), answers.labelled
        trained = _train(answers, choice.chosen.classifier, training, rng)
        measured = choice.chosen

    detector = _detector(run, answers, training, choice, trained)
    sources = [one.info.settings.graded_from for one in runs]
    detector = replace(
        detector,
        threshold=threshold,
        max_error=None if threshold is None else max_error,
        recall=None if threshold is None else recall,
        fitted_to=(*(one.info.run_id for one in runs), *filter(None, sources)),
    )
    return Calibration(
        detector=detector,
        n_fitted=int(training.sum()),
        choice=choice,
        probe_layers=list(answers.fitted.probed_states),
        metrics=_metrics(answers, measured.of_answers),
        sentence_metrics=_metrics(answers.fitted.with_own_labels(), measured.of_sentences),
        goal=goal,
        held_out=held_out,
        left_out=_left_out(runs, answers, choice.chosen.classifier),
        unused=[name for name in ON_REQUEST if is_stored(name, answers) and name not in requested],
        differing=settings_that_differ([one.info.settings for one in runs]),
    )


def _check(runs: Sequence[StoredRun], answers: Units, requested: Collection[str]) -> None:
    run_ids = [run.info.run_id for run in runs]
    these_have = f"run {run_ids[0]} has" if len(runs) == 1 else f"runs {', '.join(run_ids)} have"
    n_wrong = int(answers.wrong.sum())
    n_correct = int(answers.labelled.sum()) - n_wrong
    if min(n_correct, n_wrong) < MIN_EXAMPLES:
        raise InputError(
            f"{these_have} {n_correct:,} correct and {n_wrong:,} wrong "
            f"answers, and a detector needs {MIN_EXAMPLES} of each; score more examples that have "
            "an answer or a label, which generated text has not"
        )
    for name in requested:
        if not is_stored(name, answers):
            flag = name.replace("_", "-")
            raise InputError(
                f"--with-{flag} needs runs that were all made with the same --{flag}; "
                "leave it out, or run again"
            )


def _half_of_the_groups(answers: Units, rng: np.random.Generator) -> Bools:
    """The split must not look at labels, or the held-out groups would be no random sample."""
    traces = answers.traces
    names = traces.rows.predictions["group_id"].take(traces.prediction_rows).combine_chunks()
    groups = names.dictionary_encode().indices.to_numpy()
    return np.asarray(rng.permutation(int(groups.max()) + 1)[groups] % 2 == 0)


def _train(
    answers: Units, classifier: Classifier, training: Bools, rng: np.random.Generator
) -> TrainedClassifier:
    """With the probabilities of the other labelled answers."""
    held_out = answers.labelled & ~training
    return train(answers, {"detector": classifier}, training, held_out, rng)["detector"]


def _learn_then_test(
    answers: Units, half: Bools, goal: Goal, requested: Collection[str], rng: np.random.Generator
) -> tuple[tuple[Choice, TrainedClassifier] | None, HeldOut]:
    """The fit to `half`, if a threshold was found for it, and the record of the test.

    The classifier is chosen on that half too, or the other would be no fair test.
    """
    testing = answers.labelled & ~half
    wrong, groups = answers.wrong, answers.groups
    held_out = goal.untested(wrong[testing], groups[testing])
    if held_out.groups < held_out.needed:
        return None, held_out
    choice = choose(answers.labelled_only_in(half), requested)
    if choice.chosen.of_answers is None:
        return None, held_out
    trained = _train(answers, choice.chosen.classifier, half, rng)
    rehearsal = Scored(choice.chosen.of_answers[0, half], wrong[half], groups[half])
    held_out = goal.test(
        rehearsal, Scored(trained.probability, wrong[testing], groups[testing]), rng
    )
    return None if held_out.threshold is None else (choice, trained), held_out


def _detector(
    run: StoredRun, answers: Units, training: Bools, choice: Choice, trained: TrainedClassifier
) -> Detector:
    """Without a threshold."""
    of_sentences, with_sentences = trained.sentences, answers.through_sentences()
    if with_sentences is not answers:  # the answers were fitted whole
        rng = np.random.default_rng(0)
        of_sentences = _train(with_sentences, choice.chosen.classifier, training, rng).sentences
    token_counts = count_tokens(answers.traces, training)
    features = trained.feature_names + (of_sentences.feature_names if of_sentences else ())
    info = run.info
    return Detector(
        model=info.model,
        model_revision=info.model_revision,
        n_layers=info.n_layers,
        settings=settings_in_use(info.settings, sets_read(features, info.n_layers)),
        run_id=info.run_id,
        dataset=info.dataset,
        threshold=None,
        max_error=None,
        of_answers=_scorer(trained, token_counts),
        of_sentences=_scorer(of_sentences, token_counts) if of_sentences else None,
        classifier=choice.chosen.name,
    )


def _scorer(trained: TrainedClassifier, token_counts: dict[int, int]) -> Scorer:
    probes = dict(trained.learned.probes)
    return Scorer(
        features=trained.feature_names,
        logistic=trained.logistic,
        token_counts=token_counts if "token_commonness" in trained.feature_names else {},
        token_error_rates=_rounded(trained.learned.token_error_rates),
        word_weights=_rounded(trained.learned.word_weights),
        embedding_probe=probes.pop("embedding_probe", None),
        attention_probe=probes.pop("attention_probe", None),
        state_probes={int(name.removeprefix("probe@")): probe for name, probe in probes.items()},
    )


def _rounded(rates: Mapping[Key, float]) -> dict[Key, float]:
    return {key: rounded for key, rate in rates.items() if (rounded := round(rate, _RATE_DECIMALS))}


def _metrics(units: Units, draws: Floats | None) -> MetricsRow | None:
    if draws is None:
        return None
    row = Assessor(units, RunSummary()).row("detector", draws.mean(axis=0))
    return None if row.auc is None else row


def _left_out(runs: Sequence[StoredRun], answers: Units, classifier: Classifier) -> list[LeftOut]:
    """Each run's AUCs under a fit to the others, which has not seen the scored answer's group."""
    if len(runs) == 1:
        return []
    results = []
    run_index = run_of_answer(answers.traces.example_ids)
    for index, run in enumerate(runs):
        of_this_run = answers.labelled_only_in(run_index == index)
        of_answers, of_sentences = _fitted_to_others(answers, of_this_run.labelled, classifier)
        auc, sentence_auc = (
            _auc(of_this_run, of_answers),
            _auc(of_this_run.fitted.with_own_labels(), of_sentences),
        )
        results.append(LeftOut(run.info.run_id, run.info.dataset, auc, sentence_auc))
    return results


def _fitted_to_others(
    answers: Units, own: Bools, classifier: Classifier
) -> tuple[Floats | None, Floats | None]:
    """The probabilities of the answers and of the sentences, of which only the `own` count."""
    others, rng = answers.labelled & ~own, np.random.default_rng(0)
    if len(np.unique(answers.groups[others])) < 2:
        return None, None
    classifiers = {"detector": classifier}
    if np.isin(answers.groups[own], answers.groups[others]).any():
        of_answers, of_sentences = out_of_fold_with_sentences(answers, classifiers, others, rng)
        return of_answers["detector"], of_sentences.get("detector")
    trained = train(answers, classifiers, others, np.ones(len(own), bool), rng)["detector"]
    return trained.probability, trained.sentences.probability if trained.sentences else None


def _auc(units: Units, probability: Floats | None) -> float | None:
    wrong = units.wrong[units.labelled]
    if probability is None or wrong.all() or not wrong.any():
        return None
    return Ranking.of(wrong, probability[units.labelled]).auc
