"""The page of a run whose answers can be right or wrong."""

from collections.abc import Mapping
from typing import Any

import pyarrow.compute as pc

from reslens.storage.records import StoredRun
from reslens.tasks.analysis.results import Analysis
from reslens.tasks.report.pages.document import page
from reslens.tasks.report.pages.listing import answer_detections, list_examples

# For a reader who has the page and not the manual. A signal without an entry shows its name alone.
_MEANINGS = {
    "trajectory": "a classifier on all layers and the controls",
    "baseline": "a classifier on the final layer and the controls",
    "cross_entropy": "−log of the emitted token's final probability",
    "max_cross_entropy": "the same, for the answer's least likely token",
    "entropy": "the spread of the final layer's distribution",
    "negative_margin": "how close the runner-up came",
    "settling_depth": "the layer from which the token stays on top",
    "cross_entropy_area": "the area under the curve through the layers",
    "top_token_changes": "how often the top token changes",
    "negative_step_size": "how short the residual stream's steps are",
    "step_angle": "how sharply the residual stream turns",
    "prompt_shortness": "control: how short the prompt is",
    "answer_length": "control: how long the emitted answer is",
    "token_commonness": "control: how often the model emits that token",
    "low_token_id": "control: how early the token is in the vocabulary",
}


def run_page(run: StoredRun, analysis: Analysis, figures: Mapping[str, bytes]) -> bytes:
    scripts = ("elements.js", "layers.js", "examples.js") if analysis.scored else ()
    answers = answer_detections(run)
    return page(
        "run.html",
        figures,
        *scripts,
        info=run.info,
        summary=analysis.summary(),
        signals=_signals(analysis),
        listing=list_examples(run, analysis.examples) if analysis.scored else None,
        has_detector=len(answers) > 0,
        flagged=pc.sum(answers["flagged"]).as_py(),
        skipped=run.rows.skipped,
    )


def _signals(analysis: Analysis) -> list[dict[str, Any]]:
    """The metrics of the final layer and of whole examples, highest AUC first."""
    rows = [
        {**row, "meaning": _MEANINGS.get(row["signal"], "")}
        for row in analysis.metrics.to_pylist()
        if row["auc"] is not None and row["layer"] in (None, analysis.n_layers)
        if row["signal"] != "kl_to_final"  # which is 0 at the final layer
    ]
    return sorted(rows, key=lambda row: -row["auc"])
