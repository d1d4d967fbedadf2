"""The tables of docs/reference/findings.md that are about GPT-2. From the repository's root:

python -m benchmarks.findings [--inputs FOLDER] [--db FILE]

Runs that the database holds already are not made again. The page says where the inputs come from.
"""

import argparse
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import reslens
from reslens.storage.database import Database
from reslens.storage.records import STATES, StoredRun
from reslens.tasks.analysis.analyse import analyse
from reslens.tasks.analysis.results import Analysis
from reslens.tasks.detector.fit import calibrate
from reslens.tasks.stats.ranking import Ranking
from reslens.workflows.stored.reports import load_run

GPT2 = "openai-community/gpt2"
FITTED = "gpt2, fitted lens"
PUBLIC = ("epie", "known_1000", "cities")  # GPT-2's data sets, but for the bundled one
LENS_TOKENS = 12_000
DRAWS = 5  # of each kind of made-up labels

Key = tuple[str, str]  # the model and the data, as the tables call them


def planned(inputs: Path, lens: Path) -> dict[Key, dict[str, Any]]:
    """The options of each run."""
    data: dict[str, dict[str, Any]] = {
        "epie": {"dataset": "epie"},
        "idioms": {"dataset": "idioms"},
        "known_1000": {
            "dataset": inputs / "known_1000/known_1000.json",
            "group_column": "relation_id",
        },
        "cities": {
            "dataset": inputs / "cities/cities.csv",
            "prompt_column": "city",
            "template": "The city of {prompt} is in",
            "response_column": "country",
            "label_column": "label",
            "group_column": "city",
        },
    }
    runs = {("gpt2", name): {"model": GPT2, "probe": True, **data[name]} for name in data}
    return runs | {(FITTED, "epie"): {"model": GPT2, "lens": lens, **data["epie"]}}


def show(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print(f"\n## {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(cell, row))} |", flush=True)


def cell(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def gain(summary: dict[str, Any], prefix: str = "") -> str | None:
    """In bold where the verdict is a gain."""
    numbers = [summary[f"{prefix}gain{end}"] for end in ("", "_low", "_high")]
    if numbers[0] is None:
        return "too few" if summary.get(f"{prefix}outcome") == "too_few" else None
    text = "{:+z.3f} ({:+z.3f} to {:+z.3f})".format(*numbers)
    return f"**{text}**" if summary.get(f"{prefix}outcome") == "gain" else text


def verdicts(analyses: dict[Key, Analysis]) -> None:
    summaries = {key: analysis.summary.as_json() for key, analysis in analyses.items()}
    show(
        "Verdicts",
        [
            "model",
            "data",
            "scored",
            "accuracy",
            "final layer",
            "`control`",
            "layers add",
            "probe adds",
        ],
        (
            [
                *key,
                f"{s['scored']:,}",
                s["accuracy"],
                s["auc"],
                s["control_auc"],
                gain(s),
                gain(s, "probe_"),
            ]
            for key, s in summaries.items()
        ),
    )
    show(
        "Without the control",
        ["model", "data", "`baseline`", "`trajectory`", "difference"],
        (
            [*key, s["baseline_auc"], s["trajectory_auc"], gain(s, "baseline_")]
            for key, s in summaries.items()
            if "known_1000" in key[1]
        ),
    )


def by_layer(analyses: dict[Key, Analysis]) -> None:
    rows = []
    for model in ("gpt2", FITTED):
        metric = analyses[model, "epie"].metric
        rows.append([model, *(metric("cross_entropy", layer).auc for layer in range(13))])
    show("AUC by layer, on epie", ["layer", *map(str, range(13))], rows)


def before_the_answer(db: Path, run: dict[str, Any]) -> None:
    """Probes on the prompt's last token, beside those on the answer's. `run` has the options."""
    results = {
        place: reslens.run(db=db, **run, probe_layers="all", probe_at=place)
        for place in ("prompt", "last")
    }
    verdict_rows, layer_rows = [], []
    for place, result in results.items():
        summary = result.summary
        judged = reslens.evaluate(result, against="control", by="group_id")
        within = judged["control+probe"]["by"]["within"]
        ends = [within[f"difference{end}"] for end in ("", "_low", "_high")]
        aucs = [summary[key] for key in ("auc", "control_auc", "probe_auc")]
        within_gain = "{:+z.3f} ({:+z.3f} to {:+z.3f})".format(*ends)
        verdict_rows.append([f"`{place}`", *aucs, gain(summary, "probe_"), within_gain])
        layer_rows.append([f"`{place}`", *(row["auc"] for row in summary["probe_by_layer"])])
    aucs_header = ["final layer", "`control`", "`control+probe`"]
    header = ["`--probe-at`", *aucs_header, "probe adds", "the same, within a relation"]
    show("Before the answer, on known_1000", header, verdict_rows)
    layers = map(str, range(len(layer_rows[0]) - 1))
    show("A probe on one layer alone", ["`--probe-at`", *layers], layer_rows)


def carry_over(runs: dict[Key, StoredRun], analyses: dict[Key, Analysis]) -> None:
    def rows() -> Iterator[list[Any]]:
        by_data = {data: runs["gpt2", data] for data in PUBLIC}
        for source, run in by_data.items():
            plain = replace(run, rows=replace(run.rows, states=STATES.empty_table()))
            detectors = [calibrate(plain).detector, calibrate(run).detector]
            for target in (name for name in by_data if name != source):
                there = analyses["gpt2", target]
                aucs = []
                for detector in detectors:
                    detections = detector.score_answers(by_data[target].rows)
                    probability = detections["error_probability"].to_numpy()
                    aucs.append(Ranking.of(there.examples.wrong, probability).auc)
                yield [
                    source,
                    target,
                    there.summary.as_json()["auc"],
                    *aucs,
                    f"{aucs[1] - aucs[0]:+z.3f}",
                ]

    header = ["fitted to", "tried on", "final layer", "detector", "with probes", "difference"]
    show("Carrying over", header, rows())


def made_up_labels(run: StoredRun) -> None:
    """Labels that the layers cannot know more of than the control does."""
    rng, tokens = np.random.default_rng(0), run.rows.tokens
    ids = tokens["token_id"].to_numpy()
    initials = np.array([text.strip()[:1].lower() for text in tokens["token"].to_pylist()])
    kinds = {
        "a coin for each answer": [rng.random(len(ids)) < 0.5 for _ in range(DRAWS)],
        "a coin for each token": [(rng.random(ids.max() + 1) < 0.5)[ids] for _ in range(DRAWS)],
        "the token's first letter, before n or not": [initials < "n"],
    }

    def summary_with(labels: Any) -> dict[str, Any]:
        table = run.rows.predictions
        table = table.set_column(table.column_names.index("correct"), "correct", pa.array(labels))
        return analyse(StoredRun(run.info, replace(run.rows, predictions=table))).summary.as_json()

    rows = []
    for kind, draws in kinds.items():
        summaries = [summary_with(labels) for labels in draws]
        without = sum(round(s["baseline_gain_low"], 3) > 0 for s in summaries)
        gains = (sum(s[key] == "gain" for s in summaries) for key in ("outcome", "probe_outcome"))
        rows.append([kind, len(draws), without, *gains])
    header = ["labels", "draws", "`trajectory` beats `baseline`", "layers: gain", "probe: gain"]
    show("Made-up labels", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description="Reproduce the findings.")
    shared = Path(os.environ.get("RESLENS_SHARED_DIR", "."))
    parser.add_argument("--inputs", type=Path, default=shared / "inputs")
    parser.add_argument("--db", type=Path, default=Path("results/findings/results.duckdb"))
    options = parser.parse_args()
    lens, text = (
        options.db.with_name("gpt2.lens.safetensors"),
        options.inputs / "wikitext2/valid.txt",
    )
    plan = planned(options.inputs, lens)
    for file in (text, *(run["dataset"] for run in plan.values())):
        if isinstance(file, Path) and not file.exists():
            parser.error(f"{file} is missing; docs/reference/findings.md says where to get it")
    if not lens.exists():
        reslens.fit_lens(model=GPT2, dataset=text, tokens=LENS_TOKENS, out=lens)
    made = {key: reslens.run(db=options.db, **run) for key, run in plan.items()}
    runs = {key: load_run(Database(options.db), result.run_id) for key, result in made.items()}
    # From the rows alone, so that no stored verdict is kept.
    analyses = {key: analyse(StoredRun(run.info, run.rows)) for key, run in runs.items()}
    verdicts(analyses)
    for model in ("gpt2", FITTED):
        print(f"\n{model}: {analyses[model, 'epie'].summary.settling.text}")
    by_layer(analyses)
    before_the_answer(options.db, plan["gpt2", "known_1000"])
    carry_over(runs, analyses)
    made_up_labels(runs["gpt2", "known_1000"])


if __name__ == "__main__":
    main()
