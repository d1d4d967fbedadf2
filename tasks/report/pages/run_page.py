"""The page of a run whose answers can be right or wrong."""

from collections.abc import Mapping

from reslens.storage.records import StoredRun
from reslens.tasks.analysis.results import Analysis
from reslens.tasks.analysis.signals import MEANINGS
from reslens.tasks.grading.graders import describe_grading
from reslens.tasks.methods.registry import method_of
from reslens.tasks.methods.troubles import troubles
from reslens.tasks.report.figures.run_figures import first_panels, layer_aucs, ranked_signals
from reslens.tasks.report.pages.document import flags_of, page
from reslens.tasks.report.pages.listing import answer_detections, list_examples


def run_page(run: StoredRun, analysis: Analysis, figures: Mapping[str, bytes]) -> bytes:
    with_tokens = len(analysis.examples.example_id)
    scripts = ("layers.js", "example.js", "listing.js") if with_tokens else ()
    answers, predictions = answer_detections(run), run.rows.predictions
    layers, _, _, highs = layer_aucs(analysis.metrics, "cross_entropy").T
    return page(
        "run.html",
        figures,
        *scripts,
        info=run.info,
        summary=analysis.summary(),
        method=method_of(run.info).description,
        grading=describe_grading(run.info),
        several_tokens=len(run.rows.tokens) > with_tokens,
        has_expected=predictions["expected"].null_count < len(predictions),
        first_panels=len(first_panels(analysis)),
        misleading=layers[highs < 0.5].astype(int).tolist(),
        troubles=troubles(run),
        signals=ranked_signals(analysis),
        meanings=MEANINGS,
        listing=list_examples(run, analysis) if with_tokens else None,
        with_tokens=with_tokens,
        flags=flags_of(answers, run.summary),
        skipped=run.rows.skipped,
    )
