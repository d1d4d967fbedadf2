"""Which classifier a detector is: the control, and each dearer set of features that earns its cost.

This is forward selection by cross-validation. Every candidate meets the same folds, and a set is
added only if its verdict is a gain, so the cheaper wins where two cannot be told apart.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

from reslens.tasks.analysis.feature_gain import compare, lack_of_labels
from reslens.tasks.classify.classifiers import CONTROL, Classifier
from reslens.tasks.classify.cross_validation import cross_validate_with_sentences
from reslens.tasks.classify.units import Units
from reslens.tasks.stats.arrays import Floats
from reslens.tasks.stats.bootstrap import MIN_GROUPS, Bootstrap, groups_per_class
from reslens.tasks.stats.ranking import Ranking

# From the cheapest. The last two take further passes over each answer, so the user must ask.
_BY_COST = ("attention", "trajectory", "probe", "entailment", "p_true", "samples")
ON_REQUEST = ("p_true", "samples")


@dataclass(frozen=True)
class Candidate:
    name: str
    classifier: Classifier
    # Out of fold, (draw, answer) and (draw, sentence). None with too few groups, or no sentences.
    of_answers: Floats | None = None
    of_sentences: Floats | None = None


@dataclass(frozen=True)
class Choice:
    chosen: Candidate
    aucs: dict[str, float]  # of each candidate, by name
    by_sentence: bool  # whether they were compared by sentence, and not by answer


def choose(answers: Units, requested: Collection[str] = ()) -> Choice:
    """From the labelled answers alone. `requested` is a part of `ON_REQUEST`."""
    best = validated(answers, _cheapest(answers))
    if best.of_answers is None:
        return Choice(best, {}, by_sentence=False)
    sentences = answers.fitted.with_own_labels()
    by_sentence = answers.sentences is not None and not lack_of_labels(sentences, "features")

    def draws_of(candidate: Candidate, units: Units) -> Floats:
        draws = candidate.of_answers if units is answers else candidate.of_sentences
        assert draws is not None
        return draws[:, units.labelled]

    candidates = [best]
    for feature_set in _BY_COST:
        if feature_set in ON_REQUEST and feature_set not in requested:
            continue
        if not is_stored(feature_set, answers):
            continue
        richer = validated(answers, _extended(best, feature_set))
        candidates.append(richer)
        units = sentences if by_sentence and feature_set not in ON_REQUEST else answers
        bootstrap = Bootstrap(units.wrong[units.labelled], units.groups[units.labelled])
        verdict = compare(draws_of(best, units), draws_of(richer, units), bootstrap, "features")
        if verdict.outcome == "gain":
            best = richer

    units = sentences if by_sentence else answers
    aucs = {
        one.name: Ranking.of(units.wrong[units.labelled], draws_of(one, units).mean(axis=0)).auc
        for one in candidates
    }
    return Choice(best, aucs, by_sentence)


def is_stored(feature_set: str, answers: Units) -> bool:
    if feature_set in answers.features:
        return bool(answers.features[feature_set])
    return answers.supports(Classifier("", (feature_set,)))


def validated(answers: Units, candidate: Candidate) -> Candidate:
    """With its out-of-fold probabilities, if there are groups enough."""
    labelled = answers.labelled
    if groups_per_class(answers.wrong[labelled], answers.groups[labelled]) < MIN_GROUPS:
        return Candidate(candidate.name, candidate.classifier)
    name = candidate.name
    of_answers, of_sentences = cross_validate_with_sentences(answers, {name: candidate.classifier})
    return replace(candidate, of_answers=of_answers[name], of_sentences=of_sentences.get(name))


def _cheapest(answers: Units) -> Candidate:
    """A run of the first release stored no embeddings, and so has no control."""
    control = Classifier("the detector", CONTROL).without(["entailment"])
    if answers.supports(control):
        return Candidate("control", control)
    return Candidate("baseline", control.without(["control"]))


def _extended(candidate: Candidate, feature_set: str) -> Candidate:
    """The layers give hundreds of features, so they alone get a tighter prior."""
    classifier = candidate.classifier
    if feature_set == "trajectory":
        classifier = replace(classifier, tested=(feature_set,))
    else:
        classifier = replace(classifier, trusted=(*classifier.trusted, feature_set))
    return Candidate(f"{candidate.name}+{feature_set}", classifier)
