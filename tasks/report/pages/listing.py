"""The examples that a run's page lists, all or a stated sample, and its slider's stops."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from markupsafe import Markup

from reslens.storage.records import StoredRun
from reslens.tasks.analysis.results import Analysis, Examples, Floats, Ints
from reslens.tasks.prompts.chat import Turns
from reslens.tasks.report.asked import as_asked
from reslens.tasks.report.pages.document import embed
from reslens.tasks.report.pieces import (
    MAX_BYTES,
    MAX_CELLS,
    Packer,
    join_pieces,
    of_examples,
    read_tokens,
)
from reslens.tasks.report.wording import excerpt

MAX_EXAMPLES = 5000
MAX_ANSWER_TOKENS = 256
MAX_STOPS = 1000
MAX_TURNS = 12
# The signals that the slider offers, beside the classifiers and the user's own, and their units.
_OFFERED = {
    "sequence_cross_entropy": "nats",
    "self_consistency": "probability",
    "semantic_entropy": "nats",
    "cocoa": None,
    "p_true": "nats",
}


@dataclass(frozen=True)
class Score:
    name: str
    title: str
    unit: str | None
    values: Floats


@dataclass(frozen=True)
class Listed:
    indices: Ints  # into the analysis's examples, ascending
    ends: dict[str, int]  # how many of them were chosen as each of these, and not at random


@dataclass(frozen=True)
class Listing:
    sample: Listed
    scores: list[Score]
    ranked: bool  # whether it opens with the likeliest errors
    data: Markup


def list_examples(run: StoredRun, analysis: Analysis) -> Listing:
    examples = analysis.examples
    scores = _slider_scores(run, analysis)
    ranked = "detector" in scores and not examples.labelled.all()
    n_flagged = sum(filter(None, answer_detections(run)["flagged"].to_pylist()))
    total = len(examples.wrong)
    # A detector's slider starts at its threshold, any other where as many are kept as are correct.
    right = analysis.n_correct / max(analysis.n_correct + analysis.n_wrong, 1)
    start = round(total * (right if 0 < right < 1 else 0.5))
    sliders = [
        _stops(score, examples, total - n_flagged if name == "detector" and n_flagged else start)
        for name, score in scores.items()
    ]
    threshold = (run.summary.get("detector_source") or {}).get("threshold")
    for slider in sliders:  # the first stop that keeps what it accepts moves up to the threshold
        if slider["name"] == "detector" and threshold and 0 < n_flagged < total:
            slider["thresholds"][slider["start"]] = threshold
    size = min(MAX_EXAMPLES, max(1, MAX_CELLS * total // max(len(run.rows.layers), 1)))
    while True:
        sample = _sample(examples, scores["detector" if ranked else "cross_entropy"].values, size)
        packed = _pack(run, examples, list(scores.values()), sample.indices)
        data = embed({"sliders": sliders, "ranked": ranked, **packed})
        if (needed := len(data.encode())) <= MAX_BYTES or size == 1:
            return Listing(sample, list(scores.values()), ranked, data)
        size = max(1, int(len(sample.indices) * 0.9 * MAX_BYTES / needed))


def answer_detections(run: StoredRun) -> pa.Table:
    return run.detections.filter(run.detections["position"].is_null())


def _slider_scores(run: StoredRun, analysis: Analysis) -> dict[str, Score]:
    """Those that every answer has, the final layer's first."""
    final = analysis.examples.final_score
    scores = [Score("cross_entropy", "final-layer cross-entropy", "nats", final)]
    for name, values in analysis.examples.scores.items():
        if name in analysis.evaluated:
            scores.append(Score(name, name, None, values))
        elif name in (*analysis.reliability, "detector"):
            scores.append(Score(name, f"{name}'s probability of error", "probability", values))
        elif name in _OFFERED and not np.allclose(values, final):
            scores.append(Score(name, name, _OFFERED[name], values))
    return {s.name: s for s in scores if s is scores[0] or np.isfinite(s.values).all()}


def _stops(score: Score, examples: Examples, start: int) -> dict[str, Any]:
    """For rising thresholds, how many of all answers score at most that, and their grades."""
    order = np.argsort(score.values, kind="stable")
    ranked = score.values[order]
    thresholds = np.unique(ranked)
    if len(thresholds) > MAX_STOPS:
        places = np.linspace(0, len(ranked) - 1, MAX_STOPS - 1).astype(int)
        thresholds = np.unique(ranked[[*places, max(start - 1, 0)]])
    kept = np.searchsorted(ranked, thresholds, side="right")
    return {
        "name": score.name,
        "unit": score.unit,
        "thresholds": thresholds.tolist(),
        "kept": kept.tolist(),
        "labelled": np.cumsum(examples.labelled[order])[kept - 1].tolist(),
        "wrong": np.cumsum(examples.wrong[order])[kept - 1].tolist(),
        "start": int(np.searchsorted(kept, start)),
    }


def _sample(examples: Examples, doubt: Floats, size: int) -> Listed:
    """The examples that a reader looks for first, and the rest by lot."""
    total = len(doubt)
    if total <= size:
        return Listed(np.arange(total), {})
    surest = np.argsort(doubt, kind="stable")
    wrong, labelled = examples.wrong[surest], examples.labelled[surest]
    ends = {
        "surest wrong answers": surest[wrong][: size // 20],
        "least sure correct ones": surest[labelled & ~wrong][::-1][: size // 20],
        "most doubtful unlabelled answers": surest[~labelled][::-1][: size // 2],
    }
    chosen = np.concatenate(list(ends.values()))
    others = np.random.default_rng(0).permutation(np.setdiff1d(np.arange(total), chosen))
    indices = np.sort(np.concatenate([chosen, others[: size - len(chosen)]]))
    return Listed(indices, {name: len(found) for name, found in ends.items() if len(found)})


def _pack(run: StoredRun, examples: Examples, scores: list[Score], indices: Ints) -> dict[str, Any]:
    ids = examples.example_id[indices].tolist()
    tokens = read_tokens(run, ids, MAX_ANSWER_TOKENS + 1)
    rows = of_examples(run.rows.predictions, ids).sort_by("example_id")
    detections, choices, samples = (
        _by_example(of_examples(table, ids))
        for table in (answer_detections(run), run.rows.choices, run.rows.samples)
    )
    packer, packed = Packer(), []
    for index, row in zip(indices, rows.to_pylist(), strict=True):
        number = row["example_id"]
        answer = tokens[number]
        turns = as_asked(run.info, row | {"choices": [own["text"] for own in choices[number]]})
        in_turns, asked = run.info.settings.get("chat") or row["messages"], turns[-1]["content"]
        always = {
            "id": number,
            "prompt": excerpt(row["prompt"]),
            "expected": excerpt(row["expected"], 300),
            "emitted": excerpt(row["emitted"], 300),
            "group": excerpt(row["group_id"], 60),
            "correct": row["correct"],
            # Unrounded, so that the filters agree with the slider's counts.
            "scores": [float(score.values[index]) for score in scores],
            "pieces": [packer.piece(piece) for piece in join_pieces(answer[:MAX_ANSWER_TOKENS])],
        }
        if_any = {
            "turns": in_turns and _turns(turns),
            "asked": not in_turns and asked != row["prompt"] and excerpt(asked),
            "thinking": excerpt(row["thinking"], 2000),
            "cutOff": row["finish_reason"] == "length",
            "cutAt": len(answer) > MAX_ANSWER_TOKENS and MAX_ANSWER_TOKENS,
            "detector": [
                d[key] for d in detections[number] for key in ("error_probability", "flagged")
            ],
            "choices": list(map(_choice, choices[number])),
            "samples": list(map(_draw, samples[number])),
        }
        packed.append(always | {name: value for name, value in if_any.items() if value})
    return {"examples": packed, "words": packer.words}


def _by_example(table: pa.Table) -> dict[int, list[dict[str, Any]]]:
    rows = defaultdict(list)
    for row in table.to_pylist():
        rows[row["example_id"]].append(row)
    return rows


def _turns(messages: Turns) -> list[tuple[str, str]]:
    turns = [(excerpt(turn["role"], 60), excerpt(turn["content"])) for turn in messages]
    if len(turns) > MAX_TURNS + 1:
        turns[1 : 1 - MAX_TURNS] = [(f"⟨{len(turns) - MAX_TURNS} turns left out⟩", "")]
    return turns


def _choice(row: dict[str, Any]) -> dict[str, Any]:
    shares = row["layer_probabilities"]
    return {
        "text": excerpt(row["text"], 300),
        "nats": _finite(-row["log_probability"]),
        "tokens": row["n_tokens"],
        "chosen": row["chosen"],
        "expected": row["expected"],
        "layers": shares and [round(share, 4) for share in shares],
    }


def _draw(row: dict[str, Any]) -> dict[str, Any]:
    return {
        "text": excerpt(row["text"], 300),
        "nats": _finite(row["sequence_cross_entropy"]),
        "cluster": row["cluster"],
        "agrees": row["agrees"],
    }


def _finite(nats: float) -> float | None:
    return round(nats, 2) if math.isfinite(nats) else None
