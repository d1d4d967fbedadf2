"""Fit the ready detector to RAGTruth, and measure it. From the repository's root:

python -m benchmarks.detector [--inputs FOLDER] [--db FILE] [--out FILE]

It shares its inputs and its runs with benchmarks/ragtruth.py.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from benchmarks.findings import show
from benchmarks.ragtruth import COMPARED, TASKS, answers_of, auc, parser_with_inputs, read_task
from reslens.storage.records import Rows, StoredRun
from reslens.storage.tables import EXAMPLE_TABLES
from reslens.tasks.classify.cross_validation import FOLDS
from reslens.tasks.classify.training import train
from reslens.tasks.detector.detector import READY_DETECTOR, Detector
from reslens.tasks.detector.fit import calibrate
from reslens.tasks.detector.merged_runs import merged, run_of_answer
from reslens.tasks.stats.arrays import Ints
from reslens.tasks.stats.folds import assign_folds

THRESHOLD = 0.5
KEPT_TOKENS = 5_000  # the commonest, so that the file stays small
MAX_BYTES = 200_000
ABOUT = (
    "Fitted to the spans that RAGTruth's annotators marked as unsupported (Niu et al., arXiv "
    "2401.00396, MIT licence), in English answers. Its threshold carries no promise."
)


def ready_detector(runs: StoredRun | Sequence[StoredRun]) -> Detector:
    detector = calibrate(runs, threshold=THRESHOLD).detector
    scorer = detector.of_sentences
    assert scorer
    by_count = sorted(scorer.token_counts, key=lambda token: -scorer.token_counts[token])
    kept = sorted(by_count[:KEPT_TOKENS])
    rates = scorer.token_error_rates
    scorer = replace(
        scorer,
        token_counts={token: scorer.token_counts[token] for token in kept},
        token_error_rates={token: rates[token] for token in kept if token in rates},
    )
    return replace(detector, of_sentences=scorer, dataset="RAGTruth", about=ABOUT)


def with_a_task_left_out(runs: Mapping[str, StoredRun]) -> None:
    answers = answers_of(merged(list(runs.values())))
    task_index = run_of_answer(answers.traces.example_ids)

    def rows() -> Iterator[list[Any]]:
        for index, task in enumerate(runs):
            own = task_index == index
            fits = train(answers, COMPARED, ~own, own, np.random.default_rng(0)).values()
            wrong = answers.fitted.wrong[own[answers.fitted.traces.answer_of_unit]]
            of_sentences = [fit.sentences.probability for fit in fits if fit.sentences]
            yield [task, "sentence", *(auc(wrong, probability) for probability in of_sentences)]
            yield [task, "answer", *(auc(answers.wrong[own], fit.probability) for fit in fits)]

    show("AUC on a task that was left out", ["task", "by", *COMPARED], rows())


def on_unseen_sources(runs: Mapping[str, StoredRun]) -> None:
    """The whole recipe, its choice of classifier included, is repeated without each fold."""
    run = merged(list(runs.values()))
    answers = answers_of(run)
    example_ids, answer_of_sentence = (
        answers.traces.example_ids,
        answers.fitted.traces.answer_of_unit,
    )
    fold = assign_folds(answers.wrong, answers.groups, FOLDS, np.random.default_rng(0))
    levels = {"answer": answers, "sentence": answers.fitted}
    answer_of_unit = {"answer": np.arange(len(fold)), "sentence": answer_of_sentence}
    probability = {level: np.empty(len(units.wrong)) for level, units in levels.items()}
    flagged = {level: np.empty(len(units.wrong), bool) for level, units in levels.items()}
    for number in range(FOLDS):
        detector = ready_detector(replace(run, rows=_part(run, example_ids[fold != number])))
        found = detector.detect(_part(run, example_ids[fold == number]))
        for level, table in zip(levels, found, strict=True):
            held_out = fold[answer_of_unit[level]] == number
            probability[level][held_out] = table["error_probability"].to_numpy()
            flagged[level][held_out] = table["flagged"].to_numpy()

    def rows() -> Iterator[list[Any]]:
        task_index = run_of_answer(example_ids)
        parts = {task: task_index == index for index, task in enumerate(runs)}
        for task, in_part in (parts | {"all": task_index >= 0}).items():
            for level in ("sentence", "answer"):
                own = in_part[answer_of_unit[level]]
                wrong, flags = levels[level].wrong[own], flagged[level][own]
                shares = [float(wrong[flags].mean()), float(flags[wrong].mean())]
                yield [task, level, auc(wrong, probability[level][own]), *shares]

    header = ["task", "by", "AUC", "precision", "recall"]
    show(f"The ready detector on unseen sources, at its threshold of {THRESHOLD}", header, rows())


def _part(run: StoredRun, example_ids: Ints) -> Rows:
    chosen = pc.field("example_id").isin(example_ids)
    tables = {name: getattr(run.rows, name).filter(chosen) for name in EXAMPLE_TABLES}
    return replace(run.rows, **tables)


def main() -> None:
    parser = parser_with_inputs("Fit the ready detector, and measure it.")
    parser.add_argument("--out", type=Path, default=READY_DETECTOR)
    options = parser.parse_args()
    runs = {task: read_task(task, options) for task in TASKS}

    detector = ready_detector(list(runs.values()))
    detector.save(options.out)
    size = options.out.stat().st_size
    print(
        f"Saved {detector.classifier} to {options.out}: {size:,} bytes, of {MAX_BYTES:,} allowed."
    )
    with_a_task_left_out(runs)
    on_unseen_sources(runs)
    if size > MAX_BYTES:
        raise SystemExit("The file is too large to ship; lower KEPT_TOKENS.")


if __name__ == "__main__":
    main()
