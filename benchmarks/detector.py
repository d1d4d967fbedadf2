"""The ready detector, and the findings on RAGTruth. From the repository's root:

python -m benchmarks.detector [--inputs FOLDER] [--db FILE] [--out FILE]

The folder holds ragtruth/qa.jsonl, summary.jsonl and data2txt.jsonl. Reading them takes most of an
hour on two cores, and runs that the database holds already are resumed or not made again.
"""

import argparse
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

import reslens
from benchmarks.findings import show
from reslens.storage.database import Database
from reslens.storage.records import Rows, StoredRun
from reslens.storage.tables import EXAMPLE_TABLES
from reslens.tasks.analysis.classifiers import CLASSIFIERS, Classifier
from reslens.tasks.analysis.cross_validation import FOLDS, cross_validate_with_sentences
from reslens.tasks.analysis.folds import assign_folds
from reslens.tasks.analysis.judging import verdict_from
from reslens.tasks.analysis.ranking import Ranking
from reslens.tasks.analysis.results import Bools, Floats, Ints, Verdict
from reslens.tasks.analysis.traces import Traces
from reslens.tasks.analysis.training import train
from reslens.tasks.analysis.units import Units
from reslens.tasks.analysis.verdict import ATTENTION
from reslens.tasks.detector.detector import READY_DETECTOR, Detector
from reslens.tasks.detector.fit import calibrate
from reslens.tasks.detector.merging import merged, run_of_answer
from reslens.workflows.reports import load_run

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TASKS = ("qa", "summary", "data2txt")
OPTIONS: dict[str, Any] = {
    "revision": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    "dtype": "float32",
    "chat": True,
    "lens_layers": "final",
    "prompt_column": "question",
    "context_column": "context",
    "response_column": "response",
    "spans_column": "spans",
    "group_column": "source_id",
}
COMPARED = {
    "word overlap": Classifier("word overlap, with a sentence's place", ("words",)),
    "control": CLASSIFIERS["control"],
    "control+attention": CLASSIFIERS["control+attention"],
}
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


def answers_of(run: StoredRun) -> Units:
    return Units.of_answers(Traces.of_run(run.info, run.rows))


def auc(wrong: Bools, probability: Floats) -> float:
    return Ranking.of(wrong, probability).auc


def gain(verdict: Verdict) -> str:
    """In bold where the verdict is a gain."""
    text = f"{verdict.gain:+z.3f} ({verdict.gain_low:+z.3f} to {verdict.gain_high:+z.3f})"
    return f"**{text}**" if verdict.outcome == "gain" else text


def within_each_task(runs: Mapping[str, StoredRun]) -> None:
    def rows() -> Iterator[list[Any]]:
        for task, run in runs.items():
            answers = answers_of(run)
            of_answers, of_sentences = cross_validate_with_sentences(answers, COMPARED)
            levels = {"sentence": (answers.fitted, of_sentences), "answer": (answers, of_answers)}
            for level, (units, draws) in levels.items():
                counts = f"{units.wrong.sum():,} of {len(units.wrong):,}"
                aucs = [auc(units.wrong, draws[name].mean(axis=0)) for name in COMPARED]
                yield [task, level, counts, *aucs, gain(verdict_from(draws, units, ATTENTION))]

    header = ["task", "by", "wrong", *COMPARED, "gain from attention"]
    show("AUC on unseen sources, fitted to the same task", header, rows())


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
    parser = argparse.ArgumentParser(description="Fit the ready detector, and measure it.")
    shared = Path(os.environ.get("RESLENS_SHARED_DIR", "."))
    parser.add_argument("--inputs", type=Path, default=shared / "inputs")
    parser.add_argument("--db", type=Path, default=Path("results/ragtruth/results.duckdb"))
    parser.add_argument("--out", type=Path, default=READY_DETECTOR)
    options = parser.parse_args()
    files = {task: options.inputs / "ragtruth" / f"{task}.jsonl" for task in TASKS}
    for file in files.values():
        if not file.exists():
            parser.error(f"{file} is missing; docs/findings.md says where to get it")
    made = {task: reslens.run(MODEL, file, options.db, **OPTIONS) for task, file in files.items()}
    runs = {task: load_run(Database(options.db), result.run_id) for task, result in made.items()}

    detector = ready_detector(list(runs.values()))
    detector.save(options.out)
    size = options.out.stat().st_size
    print(
        f"Saved {detector.classifier} to {options.out}: {size:,} bytes, of {MAX_BYTES:,} allowed."
    )
    within_each_task(runs)
    with_a_task_left_out(runs)
    on_unseen_sources(runs)
    if size > MAX_BYTES:
        raise SystemExit("The file is too large to ship; lower KEPT_TOKENS.")


if __name__ == "__main__":
    main()
