"""The one-pass scores of other papers beside ours, each against the control.

python -m benchmarks.referee [--inputs FOLDER] [--db FILE]

It prints two tables of docs/reference/findings.md, and resumes. The runs are made in this process.
"""

import argparse
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from benchmarks.findings import show
from reslens.core.option_parsing import parse_options
from reslens.core.progress import Progress
from reslens.storage.database import Database
from reslens.storage.records import StoredRun
from reslens.storage.run_summary import Verdict
from reslens.tasks.analysis.analyse import analyse
from reslens.tasks.analysis.results import Analysis
from reslens.tasks.analysis.run_verdicts import judge_signals
from reslens.tasks.passes.states import usual_layers
from reslens.tasks.report.wording import last_part, with_interval
from reslens.tasks.stats.bootstrap import Bootstrap
from reslens.tasks.stats.ranking import Ranking
from reslens.workflows.job.in_process import InProcess
from reslens.workflows.run.run import run_job
from reslens.workflows.run.sweep import Sweep, check_jobs
from reslens.workflows.stored.reports import load_run

SMOL, LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "openai-community/gpt2-large"
N_LAYERS = {SMOL: 24, LARGE: 36}
TESTED = (
    *("negative_self_certainty", "rauq", "negative_coe_r", "negative_coe_c"),
    *("settling_depth", "control+trajectory", "control+probe"),
)


def data_options(inputs: Path) -> dict[str, dict[str, Any]]:
    return {
        "epie": {"dataset": "epie"},
        "known_1000": {
            "dataset": inputs / "known_1000/known_1000.json",
            "group_column": "relation_id",
        },
        "wikidata_qa": {
            "dataset": inputs / "wikidata_qa/qa_wikidata.jsonl",
            "limit": 505,
            "shots": 5,
            "match": "text",
            "max_new_tokens": 8,
        },
    }


def middle_layers(n_layers: int) -> list[int]:
    return [n_layers * twelfths // 12 for twelfths in (5, 6, 7)]


def stored_run(database: Database, model: str, dataset: Any, **given: Any) -> StoredRun:
    """With the states of the usual layers and of the middle ones."""
    layers = usual_layers(N_LAYERS[model]) + middle_layers(N_LAYERS[model])
    options = parse_options(probe_layers=layers, **given)
    (job,) = check_jobs(Sweep("score", [model], [dataset], options))
    run_job(job, database, InProcess.load(job.model.files, options), None, Progress())
    return load_run(database, job.info.run_id)


def with_states_of(run: StoredRun, layers: list[int]) -> StoredRun:
    states = run.rows.states.filter(pc.field("layer").isin(layers))
    return StoredRun(run.info, replace(run.rows, states=states))


def gain_cell(verdict: Verdict | None) -> str | None:
    if verdict is None or verdict.gain is None:
        return None
    text = with_interval(verdict.gain, verdict.gain_low, verdict.gain_high, "+")
    return f"**{text}**" if verdict.outcome == "gain" else text


def signal_rows(run: StoredRun, analysis: Analysis) -> list[list[Any]]:
    analysed = replace(run, summary=analysis.summary, scores=analysis.scores)
    verdicts = judge_signals(analysed, TESTED)
    rows = []
    for signal in ("cross_entropy", "control", *TESTED):
        metric = analysis.metric(signal, run.info.n_layers if signal == "cross_entropy" else None)
        assert metric
        cost = round(metric.cost or 0)
        rows.append([f"`{signal}`", metric.auc, metric.prr, cost, gain_cell(verdicts.get(signal))])
    return rows


def less_usual_probe(run: StoredRun, usual: Analysis, other: Analysis) -> str:
    """The difference in the AUC of `control+probe`, on the same resamples of the groups."""
    wrong = usual.examples.wrong
    assert np.array_equal(wrong, other.examples.wrong)
    predictions = run.rows.predictions.filter(
        pc.field("example_id").isin(usual.examples.example_id)
    )
    _, groups = np.unique(predictions["group_id"].to_pylist(), return_inverse=True)
    bootstrap = Bootstrap(wrong, groups)
    first, second = (Ranking.of(wrong, a.examples.scores["control+probe"]) for a in (usual, other))
    low, high = bootstrap.interval(bootstrap.aucs(second) - bootstrap.aucs(first))
    return with_interval(second.auc - first.auc, low, high, "+")


def main() -> None:
    parser = argparse.ArgumentParser(description="Referee the one-pass scores.")
    shared = Path(os.environ.get("RESLENS_SHARED_DIR", "."))
    parser.add_argument("--inputs", type=Path, default=shared / "inputs")
    parser.add_argument("--db", type=Path, default=Path("results/findings/results.duckdb"))
    arguments = parser.parse_args()
    database = Database(arguments.db)
    database.prepare()
    probe_rows = []
    for model, n_layers in N_LAYERS.items():
        usual, middle = usual_layers(n_layers), middle_layers(n_layers)
        for data, options in data_options(arguments.inputs).items():
            dtype = "bfloat16" if model == SMOL and data != "epie" else "float32"
            whole = stored_run(database, model, dtype=dtype, rauq=True, **options)
            run = with_states_of(whole, usual)
            analysis = analyse(run)
            summary = analysis.summary
            title = f"{last_part(model)} on {data}, {dtype}: {summary.scored:,} answers"
            header = ["signal", "AUC", "PRR", "tokens", "adds to `control`"]
            show(f"{title}, accuracy {summary.accuracy:.3f}", header, signal_rows(run, analysis))
            print(summary.settling.text if summary.settling else "")

            variants = [with_states_of(whole, middle)]
            if "match" in options:  # of one token, the mean is the last
                means = stored_run(database, model, dtype=dtype, probe_at="mean", **options)
                variants += [with_states_of(means, usual), with_states_of(means, middle)]
            differences = [less_usual_probe(run, analysis, analyse(one)) for one in variants]
            probe_rows.append([last_part(model), data, *differences])
    header = ["model", "data", "middle layers", "mean over the answer", "both"]
    show("Other probes, less the default", header, probe_rows)


if __name__ == "__main__":
    main()
