"""Fit the ready detector, and measure it. From the repository's root:

python -m benchmarks.detector [--inputs FOLDER] [--kept FOLDER] [--dtype bfloat16]

The entailment model's outputs are kept on disk, so an interrupted run resumes.
"""

import argparse
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.detector_data import (
    ENTAILMENT_MODEL,
    FOLDS,
    PARTS,
    Judged,
    KeptEntailment,
    cases,
    labelled_answers,
)
from benchmarks.detector_fit import fit_classifier, fit_probe, fit_word_weights
from benchmarks.findings import show
from benchmarks.workloads import CHAT_MODEL, CHAT_REVISION
from reslens.tasks.detector.detector import READY_DETECTOR, Detector
from reslens.tasks.detector.scorer import Scorer
from reslens.tasks.detector.sentence_flags import ScoredSentences
from reslens.tasks.models.model_files import ModelFiles
from reslens.tasks.sentences.alignment import SENTENCE_RULE
from reslens.tasks.sentences.claims import NO_CLAIM_PROBE
from reslens.tasks.signals.claim_features import CERTAIN
from reslens.tasks.stats.arrays import Bools, Floats
from reslens.tasks.stats.bootstrap import Bootstrap
from reslens.tasks.stats.linear import Logistic
from reslens.tasks.stats.ranking import Ranking

THRESHOLD = 0.5
LANGUAGE_CASES = Path(__file__).with_name("language_cases.jsonl")
# Shares and not counts, or a short claim would pass for being short.
OVERLAP = (
    *("claim_novel_words", "claim_novel_stems", "claim_outside_premise", "claim_novel_numbers"),
    *("claim_novel_names", "claim_misplaced_numbers", "claim_misplaced_names"),
    "claim_negation_differs",
)
READY = ("claim_doubt", *OVERLAP, "claim_word_score")
COMPARED = ("ready", "entailment alone", "word overlap")
ABOUT = (
    "Fitted to the labels of RAGTruth's annotators (Niu et al., arXiv 2401.00396, MIT licence), "
    "SummEdits' (Laban et al., arXiv 2305.14540, Apache-2.0) and BEGIN's (Dziri et al., arXiv "
    "2105.00071, CC BY 4.0), on English answers. Its threshold carries no promise."
)

Scores = dict[str, Floats]  # by each of COMPARED, (sentence,) the probability of an error


class Recipe:
    """The whole fit, on any part of the sets."""

    def __init__(self, judged: Judged, marked: Judged) -> None:
        """`marked` is all of RAGTruth, of which the entailment model has read only a sample."""
        self.judged = judged
        marked_fold = marked.by_sentence("fold")
        self._word_weights = fit_word_weights(marked, marked_fold >= 0)
        # A source of RAGTruth gets the word weights of a fit without it, as a new source would.
        word_score = judged.claims.word_score(self._word_weights)
        for fold in range(FOLDS):
            own = (judged.by_sentence("family") == "RAGTruth") & (
                judged.by_sentence("fold") == fold
            )
            without = fit_word_weights(marked, marked_fold != fold)
            word_score[own] = judged.claims.word_score(without)[own]
        self._features = judged.claims.overlap() | judged.claims.entailment()
        self._features["claim_word_score"] = word_score

    def scorer(self, names: Sequence[str]) -> Scorer:
        every = np.ones(len(self.judged.answer), bool)
        logistic = fit_classifier(self.judged, self._features, names, every)
        return Scorer(tuple(names), logistic, word_weights=self._word_weights)

    def held_out(self, split: Any) -> Scores:
        """Each sentence's scores from a fit to those with another value of `split`."""
        judged = self.judged
        log_odds = {name: np.empty(len(split)) for name in ("ready", "word overlap")}
        for value in np.unique(split):
            own = split == value
            has_word_weights = (judged.by_sentence("family")[~own] == "RAGTruth").any()
            ready = READY if has_word_weights else READY[:-1]
            for of_all, names in zip(log_odds.values(), (ready, OVERLAP), strict=True):
                logistic = fit_classifier(judged, self._features, names, ~own)
                inputs = np.array([self._features[name][own] for name in names]).T
                of_all[own] = logistic.log_odds(inputs)
        return scores_of(judged, log_odds)

    def on(self, other: Judged) -> Scores:
        scorers = {"ready": self.scorer(READY), "word overlap": self.scorer(OVERLAP)}
        return scores_of(
            other, {name: one.log_odds_of_claims(other.claims) for name, one in scorers.items()}
        )


def scores_of(judged: Judged, log_odds: Mapping[str, Floats]) -> Scores:
    """All three have the same claims. Entailment alone is the model's own, with nothing fitted."""
    doubt = np.clip(judged.claims.entailment()["claim_non_entailment"], 1e-9, 1 - 1e-9)
    log_odds = {**log_odds, "entailment alone": np.log(doubt / (1 - doubt))}
    return {
        name: ScoredSentences.of(
            judged.answer, judged.rows.sentences, judged.claims.settled(log_odds[name])
        ).probability(THRESHOLD)
        for name in COMPARED
    }


def ready_detector(of_sentences: Scorer, entailment_model: ModelFiles) -> Detector:
    unchanged = Logistic(np.ones(1), np.array([-CERTAIN]), np.array([CERTAIN]), 0.0)
    settings = {
        "chat": True,
        "lens_layers": "final",
        "entailment_model": entailment_model.revision,
        "entailment_from": ENTAILMENT_MODEL,
        "rules": [f"sentences {SENTENCE_RULE}"],
    }
    return Detector(
        model=CHAT_MODEL,
        model_revision=CHAT_REVISION,
        n_layers=30,
        settings=settings,
        run_id="ready",
        dataset="RAGTruth, SummEdits, BEGIN",
        threshold=THRESHOLD,
        max_error=None,
        of_answers=Scorer(("worst_sentence",), unchanged),
        of_sentences=of_sentences,
        classifier="claims",
        about=ABOUT,
    )


def measured(judged: Judged, scores: Scores, chosen: Bools, by_answer: bool) -> list[Any]:
    """The counts; then for the detector the shares flagged; then each score's AUC and accuracy."""
    parts, groups = judged.by_sentence("part"), judged.by_sentence("group")
    group = np.unique(np.char.add(parts, groups.astype(str)), return_inverse=True)[1][chosen]
    units = (judged.answer if by_answer else np.arange(len(chosen)))[chosen]
    starts = np.unique(units, return_index=True)[1]
    wrong = np.logical_or.reduceat(judged.wrong[chosen], starts)
    bootstrap = Bootstrap(wrong, group[starts])
    cells: list[Any] = [f"{wrong.sum():,} of {len(wrong):,}"]
    for name, score in scores.items():
        probability = np.maximum.reduceat(score[chosen], starts)
        ranking, flagged = Ranking.of(wrong, probability), probability > THRESHOLD
        caught, false_alarms = flagged[wrong].mean(), flagged[~wrong].mean()
        accuracy = f"{(caught + 1 - false_alarms) / 2:.2f}"
        if name == "ready":
            low, high = bootstrap.interval(bootstrap.aucs(ranking))
            cells += [f"{ranking.auc:.2f} ({low:.2f} to {high:.2f})", accuracy]
            cells += [f"{caught:.0%}", f"{false_alarms:.0%}"]
        else:
            cells.append(f"{ranking.auc:.2f}, {accuracy}")
    return cells


def show_accuracy(recipe: Recipe) -> None:
    judged = recipe.judged
    family, part = judged.by_sentence("family"), judged.by_sentence("part")
    by_family, by_part = recipe.held_out(family), recipe.held_out(part)
    by_source = recipe.held_out(np.where(family == "RAGTruth", judged.by_sentence("fold"), -1))

    def rows() -> Iterator[list[Any]]:
        for name in ("SummEdits", "BEGIN"):
            yield [name, "answer", "the set", *measured(judged, by_family, family == name, True)]
        for name in (name for name, one in PARTS.items() if one.family == "SummEdits"):
            cells = measured(judged, by_part, part == name, True)
            yield [f"SummEdits, `{name}`", "answer", "the domain", *cells]
        for left_out, scores in (("its sources", by_source), ("the set", by_family)):
            for name in (name for name, one in PARTS.items() if one.family == "RAGTruth"):
                cells = measured(judged, scores, part == name, False)
                yield [f"RAGTruth, `{name}`", "sentence", left_out, *cells]
        for name in (name for name, one in PARTS.items() if one.family == "RAGTruth"):
            cells = measured(judged, by_source, part == name, True)
            yield [f"RAGTruth, `{name}`", "answer", "its sources", *cells]

    header = ["on", "by", "left out", "wrong", "AUC", "balanced accuracy", "caught", "false alarms"]
    show(f"The ready detector, at its threshold of {THRESHOLD}", [*header, *COMPARED[1:]], rows())


def show_cases(recipe: Recipe, named: Mapping[str, Judged]) -> None:
    def rows() -> Iterator[list[str]]:
        for name, judged in named.items():
            flags = [score > THRESHOLD for score in recipe.on(judged).values()]
            wrong = judged.wrong
            counts = [f"{flagged[wrong].sum()}, {flagged[~wrong].sum()}" for flagged in flags]
            yield [name, f"{wrong.sum()}, {(~wrong).sum()}", *counts]

    show(
        "Errors caught, and other sentences flagged", ["cases", "errors, others", *COMPARED], rows()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    shared = Path(os.environ.get("RESLENS_SHARED_DIR", "."))
    parser.add_argument("--inputs", type=Path, default=shared / "inputs")
    parser.add_argument("--kept", type=Path, default=Path("results/detector"))
    parser.add_argument("--dtype", default="bfloat16", help="float32 where a CPU lacks bfloat16")
    options = parser.parse_args()
    model = KeptEntailment(options.kept / f"{options.dtype}.sqlite", options.dtype)

    probe, claims_nothing, found = fit_probe(model)
    probe.save(NO_CLAIM_PROBE)
    print(
        f"Held out, the probe finds {found[claims_nothing].mean():.1%} of {claims_nothing.sum()} "
        f"examples that claim nothing, and passes over {found[~claims_nothing].mean():.1%} of "
        f"{(~claims_nothing).sum()} claims."
    )
    answers = labelled_answers(options.inputs)
    marked = Judged.of([one for one in answers if one.wrong_spans is not None], None)
    recipe = Recipe(Judged.of([one for one in answers if one.is_sampled], model), marked)
    ready_detector(recipe.scorer(READY), model.files).save(READY_DETECTOR)
    show_accuracy(recipe)

    named = {"rag_cases": cases(options.inputs / "rag_cases" / "cases.jsonl")}
    by_language = groupby(cases(LANGUAGE_CASES), lambda one: one.part)
    named |= {language: list(of_language) for language, of_language in by_language}
    show_cases(recipe, {name: Judged.of(of_name, model) for name, of_name in named.items()})


if __name__ == "__main__":
    main()
