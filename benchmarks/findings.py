"""The tables of docs/findings.md. From the repository's root:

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
from reslens.tasks.analysis.ranking import Ranking
from reslens.tasks.analysis.results import Analysis
from reslens.tasks.detector.fit import calibrate
from reslens.workflows.reports import load_run

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-360M-Instruct"
FITTED = "gpt2, fitted lens"
PUBLIC = ("epie", "known_1000", "cities")  # GPT-2's data sets, but for the bundled one
LENS_TOKENS = 12_000
DRAWS = 5  # of each kind of made-up labels
QUESTION_SIGNALS = (
    *("sequence_cross_entropy", "self_consistency", "semantic_entropy", "cocoa", "p_true"),
    *("baseline", "control", "control+trajectory", "control+probe"),
)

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
        "wikidata_qa": {
            "dataset": inputs / "wikidata_qa/qa_wikidata.jsonl",
            "limit": 205,
            "shots": 5,
            "match": "text",
            "max_new_tokens": 8,
            "samples": 5,
            "p_true": True,
        },
    }
    data["half of known_1000"] = data["known_1000"] | {"limit": 600}
    wanted = {
        GPT2: (*PUBLIC, "idioms"),
        SMOL: ("half of known_1000", "wikidata_qa"),
    }
    runs = {
        (model.partition("/")[2], name): {"model": model, "probe": True, **data[name]}
        for model, names in wanted.items()
        for name in names
    }
    return runs | {(FITTED, n): {"model": GPT2, "lens": lens, **data[n]} for n in PUBLIC[:2]}


def show(title: str, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print(f"\n## {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        cells = (f"{c:.3f}" if isinstance(c, float) else "" if c is None else str(c) for c in row)
        print(f"| {' | '.join(cells)} |", flush=True)


def gain(summary: dict[str, Any], prefix: str = "") -> str | None:
    """In bold where the verdict is a gain."""
    numbers = [summary[f"{prefix}gain{end}"] for end in ("", "_low", "_high")]
    if numbers[0] is None:
        return "too few" if summary.get(f"{prefix}outcome") == "too_few" else None
    text = "{:+z.3f} ({:+z.3f} to {:+z.3f})".format(*numbers)
    return f"**{text}**" if summary.get(f"{prefix}outcome") == "gain" else text


def verdicts(analyses: dict[Key, Analysis]) -> None:
    summaries = {key: analysis.summary() for key, analysis in analyses.items()}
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
    chosen = {key[0]: analyses[key] for key in (("gpt2", "epie"), (FITTED, "epie"))}
    rows = (
        [n, *(a.metric("cross_entropy", at)["auc"] for at in range(13))] for n, a in chosen.items()
    )
    show("AUC by layer, on epie", ["layer", *map(str, range(13))], rows)


def questions(analysis: Analysis) -> None:
    rows = (
        [
            f"`{m['signal']}`",
            f"{m['auc']:.3f} ({m['auc_low']:.3f} to {m['auc_high']:.3f})",
            m["prr"],
            round(m["cost"]),
        ]
        for m in map(analysis.metric, QUESTION_SIGNALS)
    )
    show("One pass beside sampling", ["signal", "AUC", "PRR", "tokens"], rows)


def carry_over(runs: dict[Key, StoredRun], analyses: dict[Key, Analysis]) -> None:
    def rows() -> Iterator[list[Any]]:
        own = {data: runs["gpt2", data] for data in PUBLIC}
        for source, run in own.items():
            plain = replace(run, rows=replace(run.rows, states=STATES.empty_table()))
            detectors = [calibrate(each).detector for each in (plain, run)]
            for target in (name for name in own if name != source):
                there = analyses["gpt2", target]
                found = (d.score_answers(own[target].rows)["error_probability"] for d in detectors)
                aucs = [Ranking.of(there.examples.wrong, p.to_numpy()).auc for p in found]
                yield [source, target, there.summary()["auc"], *aucs, f"{aucs[1] - aucs[0]:+z.3f}"]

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
        return analyse(replace(run, rows=replace(run.rows, predictions=table))).summary()

    rows = []
    for kind, draws in kinds.items():
        found = [summary_with(labels) for labels in draws]
        without = sum(round(s["baseline_gain_low"], 3) > 0 for s in found)
        gains = (sum(s[key] == "gain" for s in found) for key in ("outcome", "probe_outcome"))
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
            parser.error(f"{file} is missing; docs/findings.md says where to get it")
    if not lens.exists():
        reslens.fit_lens(model=GPT2, dataset=text, tokens=LENS_TOKENS, out=lens)
    made = {key: reslens.run(db=options.db, **run) for key, run in plan.items()}
    runs = {key: load_run(Database(options.db), result.run_id) for key, result in made.items()}
    analyses = {key: analyse(run) for key, run in runs.items()}
    verdicts(analyses)
    made_up_labels(runs["gpt2", "known_1000"])
    by_layer(analyses)
    questions(analyses[SMOL.partition("/")[2], "wikidata_qa"])
    carry_over(runs, analyses)


if __name__ == "__main__":
    main()
