"""The findings on RAGTruth: what finds the sentences that a context does not support.

python -m benchmarks.ragtruth [--inputs FOLDER] [--db FILE] [--entailment TASK...] [--larger N]

The folder holds ragtruth/qa.jsonl, summary.jsonl and data2txt.jsonl. Reading them takes an hour or
two on two cores, and runs that the database holds already are resumed or not made again.
"""

import argparse
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import reslens
from benchmarks.detector_data import ENTAILMENT_MODEL
from benchmarks.findings import show
from reslens.storage.database import Database
from reslens.storage.records import StoredRun
from reslens.storage.run_summary import Verdict
from reslens.tasks.analysis.feature_gain import ATTENTION
from reslens.tasks.analysis.run_verdicts import verdict_from
from reslens.tasks.classify.classifiers import CLASSIFIERS, Classifier
from reslens.tasks.classify.cross_validation import cross_validate_with_sentences
from reslens.tasks.classify.units import Units
from reslens.tasks.signals.signals import signals_of
from reslens.tasks.signals.traces import Traces
from reslens.tasks.stats.arrays import Bools, Floats
from reslens.tasks.stats.ranking import Ranking
from reslens.workflows.stored.reports import load_run

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
TASKS = ("qa", "summary", "data2txt")
OPTIONS: dict[str, Any] = {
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
SIGNALS = ("cross_entropy", "negative_context_gain", "non_entailment")


def parser_with_inputs(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    shared = Path(os.environ.get("RESLENS_SHARED_DIR", "."))
    parser.add_argument("--inputs", type=Path, default=shared / "inputs")
    parser.add_argument("--db", type=Path, default=Path("results/ragtruth/results.duckdb"))
    return parser


def read_task(task: str, places: argparse.Namespace, model: str = MODEL, **more: Any) -> StoredRun:
    file = places.inputs / "ragtruth" / f"{task}.jsonl"
    if not file.exists():
        raise SystemExit(f"{file} is missing; docs/reference/findings.md says where to get it")
    revision = REVISION if model == MODEL else None
    result = reslens.run(model, file, places.db, revision=revision, **OPTIONS, **more)
    return load_run(Database(places.db), result.run_id)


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
        for title, run in runs.items():
            answers = answers_of(run)
            of_answers, of_sentences = cross_validate_with_sentences(answers, COMPARED)
            levels = {"sentence": (answers.fitted, of_sentences), "answer": (answers, of_answers)}
            for level, (units, draws) in levels.items():
                scores = signals_of(units.traces)
                scores |= {name: draws[name].mean(axis=0) for name in COMPARED}
                aucs = [
                    auc(units.wrong, scores[name]) if name in scores else None
                    for name in (*SIGNALS, *COMPARED)
                ]
                counts = f"{units.wrong.sum():,} of {len(units.wrong):,}"
                yield [title, level, counts, *aucs, gain(verdict_from(draws, units, ATTENTION))]

    header = ["task", "by", "wrong", *SIGNALS, *COMPARED, "gain from attention"]
    show("AUC on unseen sources, fitted to the same task", header, rows())


def main() -> None:
    parser = parser_with_inputs("Measure each signal on RAGTruth.")
    parser.add_argument("--entailment", nargs="*", choices=TASKS, default=TASKS, metavar="TASK")
    parser.add_argument("--larger", type=int, metavar="N", help="its qa answers; default: all")
    options = parser.parse_args()
    runs = {task: read_task(task, options) for task in TASKS}
    for task in options.entailment:
        runs[f"{task}, with entailment"] = read_task(
            task, options, entailment_model=ENTAILMENT_MODEL
        )
    if options.larger:
        runs[f"qa, first {options.larger}"] = read_task("qa", options, limit=options.larger)
    runs["qa, 360M"] = read_task("qa", options, LARGER_MODEL, limit=options.larger)
    within_each_task(runs)


if __name__ == "__main__":
    main()
