"""The examples that a run's page lists, all or a stated sample, and its slider's stops."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from markupsafe import Markup

from reslens.storage.records import StoredRun
from reslens.tasks.analysis.results import Bools, Examples, Floats, Ints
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


@dataclass(frozen=True)
class Sample:
    indices: Ints  # into the analysis's examples, ascending
    surest_wrong: int  # how many of them were chosen as such, and not at random
    least_sure_right: int


@dataclass(frozen=True)
class Listing:
    sample: Sample
    scores: list[str]  # the names of the scores that the slider can use
    data: Markup


def choose(examples: Examples, size: int) -> Sample:
    """The examples that a reader looks for first, a twentieth at each end, and the rest by lot."""
    total = len(examples.wrong)
    if total <= size:
        return Sample(np.arange(total), 0, 0)
    ranked = np.argsort(examples.final_score, kind="stable")
    surest_wrong = ranked[examples.wrong[ranked]][: size // 20]
    least_sure_right = ranked[~examples.wrong[ranked]][::-1][: size // 20]
    ends = np.concatenate([surest_wrong, least_sure_right])
    others = np.random.default_rng(0).permutation(np.setdiff1d(np.arange(total), ends))
    indices = np.sort(np.concatenate([ends, others[: size - len(ends)]]))
    return Sample(indices, len(surest_wrong), len(least_sure_right))


def list_examples(run: StoredRun, examples: Examples) -> Listing:
    scores = _scores(run, examples)
    sliders = [stops(values, examples.wrong) for values in scores.values()]
    total = len(examples.wrong)
    size = min(MAX_EXAMPLES, max(1, MAX_CELLS * total // max(len(run.rows.layers), 1)))
    while True:
        sample = choose(examples, size)
        data = embed({"sliders": sliders, **_pack(run, examples, scores, sample.indices)})
        if (needed := len(data.encode())) <= MAX_BYTES or size == 1:
            return Listing(sample, list(scores), data)
        size = max(1, int(len(sample.indices) * 0.9 * MAX_BYTES / needed))


def answer_detections(run: StoredRun) -> pa.Table:
    return run.detections.filter(run.detections["position"].is_null())


def _scores(run: StoredRun, examples: Examples) -> dict[str, Floats]:
    scores = {"final-layer cross-entropy": examples.final_score}
    if examples.trajectory is not None:
        scores["trajectory's probability of error"] = examples.trajectory
    detections = answer_detections(run).sort_by("example_id")
    if np.array_equal(detections["example_id"].to_numpy(), examples.example_id):
        scores["detector's probability of error"] = detections["error_probability"].to_numpy()
    return scores


def _pack(
    run: StoredRun, examples: Examples, scores: dict[str, Floats], indices: Ints
) -> dict[str, Any]:
    ids = examples.example_id[indices].tolist()
    tokens = read_tokens(run, ids, MAX_ANSWER_TOKENS + 1)
    rows = of_examples(run.rows.predictions, ids).sort_by("example_id")
    rows = rows.select(["example_id", "prompt", "expected", "emitted", "group_id"])
    detections = {
        row["example_id"]: (round(row["error_probability"], 4), row["flagged"])
        for row in of_examples(answer_detections(run), ids).to_pylist()
    }
    packer, packed = Packer(), []
    for index, row in zip(indices, rows.to_pylist(), strict=True):
        answer = tokens[row["example_id"]]
        example = {
            "id": row["example_id"],
            "prompt": excerpt(row["prompt"]),
            "expected": excerpt(row["expected"], 300),
            "emitted": excerpt(row["emitted"], 300),
            "group": excerpt(row["group_id"], 60),
            "wrong": bool(examples.wrong[index]),
            "depth": round(float(examples.settling_depth[index]), 1),
            # Unrounded, so that the filters agree with the slider's counts.
            "scores": [float(values[index]) for values in scores.values()],
            "pieces": [packer.piece(piece) for piece in join_pieces(answer[:MAX_ANSWER_TOKENS])],
        }
        if len(answer) > MAX_ANSWER_TOKENS:
            example["cutAt"] = MAX_ANSWER_TOKENS
        if row["example_id"] in detections:
            example["detector"] = detections[row["example_id"]]
        packed.append(example)
    return {"examples": packed, "words": packer.words}


def stops(scores: Floats, wrong: Bools) -> dict[str, Any]:
    """For rising thresholds, how many answers score at most that, and how many of them are wrong.

    The slider starts where about as many answers are kept as are correct.
    """
    order = np.argsort(scores, kind="stable")
    ranked = scores[order]
    thresholds = np.unique(ranked)
    if len(thresholds) > MAX_STOPS:
        thresholds = np.unique(ranked[np.linspace(0, len(ranked) - 1, MAX_STOPS).astype(int)])
    kept = np.searchsorted(ranked, thresholds, side="right")
    n_correct = int((~wrong).sum())
    start = n_correct if 0 < n_correct < len(scores) else len(scores) // 2
    return {
        "thresholds": thresholds.tolist(),
        "kept": kept.tolist(),
        "wrong": np.cumsum(wrong[order])[kept - 1].tolist(),
        "start": int(np.searchsorted(kept, start)),
    }
