"""From a scored run to a detector, with a threshold where the data can support one."""

from dataclasses import replace

import numpy as np

from reslens.core.errors import InputError
from reslens.storage.records import StoredRun
from reslens.tasks.analysis.bootstrap import groups_per_class
from reslens.tasks.analysis.classifiers import Classifier
from reslens.tasks.analysis.commonness import count_tokens
from reslens.tasks.analysis.cross_validation import cross_validate, out_of_fold
from reslens.tasks.analysis.metrics import Assessor, MetricsRow
from reslens.tasks.analysis.results import Bools
from reslens.tasks.analysis.traces import Traces
from reslens.tasks.analysis.training import TrainedClassifier, train
from reslens.tasks.analysis.units import Units, groups_as_stored
from reslens.tasks.detector.calibration import Calibration, HeldOut
from reslens.tasks.detector.detector import Detector
from reslens.tasks.detector.threshold import (
    answers_needed,
    one_for_each_group,
    pick_threshold,
    plan_sequence,
)

MIN_EXAMPLES = 10  # of each class
MIN_MAX_ERROR = 1e-9
_CLASSIFIERS = {
    "detector": Classifier(
        "`trajectory`, with probes if the run stored states", ("baseline", "probe"), ("trajectory",)
    )
}


def calibrate(run: StoredRun, max_error: float | None = None) -> Calibration:
    """Fit a detector. With `max_error`, half of the groups are kept apart to pick its threshold."""
    if max_error is not None and not MIN_MAX_ERROR <= max_error < 1:
        raise InputError(f"--max-error is a share between 0 and 1, such as 0.1, not {max_error}")
    units = Units.of(Traces.of_run(run.info, run.rows))
    n_wrong = int(units.wrong.sum())
    n_correct = int(units.labelled.sum()) - n_wrong
    if min(n_correct, n_wrong) < MIN_EXAMPLES:
        raise InputError(
            f"run {run.info.run_id} has {n_correct:,} correct and {n_wrong:,} wrong "
            f"answers, and a detector needs {MIN_EXAMPLES} of each; score more examples that have "
            "an answer or a label, which generated text has not"
        )

    rng = np.random.default_rng(0)
    training = units.labelled
    trained, held_out = None, None
    if max_error is not None:
        half = units.labelled & _half_of_the_groups(units, rng)
        trained, held_out = _learn_then_test(units, half, max_error, rng)
        if trained:
            training = half
    if trained is None:
        trained = _train(units, training, rng)

    threshold = held_out.threshold if held_out else None
    detector = Detector(
        model=run.info.model,
        model_revision=run.info.model_revision,
        n_layers=run.info.n_layers,
        settings=dict(run.info.settings),
        run_id=run.info.run_id,
        dataset=run.info.dataset,
        threshold=threshold,
        max_error=None if threshold is None else max_error,
        logistic=trained.logistic,
        features=trained.feature_names,
        probes={int(name.removeprefix("probe@")): p for name, p in trained.learned.probes.items()},
        token_counts=count_tokens(units.traces, training),
    )
    return Calibration(detector, int(training.sum()), _metrics(units), max_error, held_out)


def _metrics(units: Units) -> MetricsRow | None:
    """Out of fold, over the whole run. None with too few groups."""
    if groups_per_class(units.wrong[units.labelled], units.groups[units.labelled]) < 2:
        return None
    probability = cross_validate(units, _CLASSIFIERS)["detector"].mean(axis=0)
    return Assessor(units).row("detector", probability)


def _half_of_the_groups(units: Units, rng: np.random.Generator) -> Bools:
    """The split must not look at labels, or the held-out groups would be no random sample."""
    groups = groups_as_stored(units.traces)
    return np.asarray(rng.permutation(int(groups.max()) + 1)[groups] % 2 == 0)


def _train(units: Units, training: Bools, rng: np.random.Generator) -> TrainedClassifier:
    """With the probabilities of the other labelled answers."""
    return train(units, _CLASSIFIERS, training, units.labelled & ~training, rng)["detector"]


def _learn_then_test(
    units: Units, training: Bools, max_error: float, rng: np.random.Generator
) -> tuple[TrainedClassifier | None, HeldOut]:
    """The classifier that a threshold was found for, if one was, and the record of the test."""
    testing = units.labelled & ~training
    wrong = units.wrong[testing]
    trials = one_for_each_group(units.groups[testing], rng)
    held_out = HeldOut(answers=len(wrong), groups=len(trials), needed=answers_needed(max_error))
    if held_out.groups < held_out.needed or not training.any():
        return None, held_out
    rehearsal = out_of_fold(units, _CLASSIFIERS, training, rng)["detector"]
    sequence = plan_sequence(
        rehearsal[training], units.wrong[training], units.groups[training], len(trials), max_error
    )
    trained = _train(units, training, rng)
    threshold = pick_threshold(sequence, trained.probability, wrong, trials, max_error)
    if threshold is None:
        return None, held_out
    accepted = trained.probability <= threshold
    return trained, replace(
        held_out,
        threshold=threshold,
        share_accepted=float(accepted.mean()),
        share_wrong=float(wrong[accepted].mean()),
    )
