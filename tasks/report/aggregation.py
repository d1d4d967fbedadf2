"""A run's last step: tables in, metrics and files out. It never sees the database."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pyarrow as pa

from reslens.storage.records import METRICS, SCORES, SentenceResults, StoredRun
from reslens.storage.run_summary import RunSummary
from reslens.tasks.detector.applying import with_detections
from reslens.tasks.detector.detector import Detector
from reslens.tasks.methods.all_methods import method_of

if TYPE_CHECKING:
    from reslens.tasks.analysis.slices import Slicing


@dataclass(frozen=True)
class Aggregated:
    summary: RunSummary
    detections: pa.Table
    files: dict[str, bytes]
    metrics: pa.Table = field(default_factory=METRICS.empty_table)
    scores: pa.Table = field(default_factory=SCORES.empty_table)
    sentence_results: SentenceResults = field(default_factory=SentenceResults)
    slicings: tuple["Slicing", ...] = ()  # for each column of `StoredRun.sliced_by`


def aggregate(run: StoredRun, detector: Detector | None = None) -> Aggregated:
    """Apply the detector, analyse and draw. Without one, the run keeps what an earlier one said."""
    # Imported here, so that a driver can name this task without scikit-learn and matplotlib.
    from reslens.tasks.analysis.analyse import analyse, outline
    from reslens.tasks.analysis.slices import slicings_of
    from reslens.tasks.report.report_files import generation_report, run_report

    if method_of(run.info).free_text:
        return Aggregated(outline(run), run.detections, generation_report(run))
    if detector and len(run.rows.predictions):
        run = with_detections(run, detector)
    analysis = analyse(run)
    slicings = slicings_of(run, analysis)
    return Aggregated(
        summary=analysis.summary,
        detections=run.detections,
        files=run_report(run, analysis, slicings),
        metrics=analysis.metrics,
        scores=analysis.scores,
        sentence_results=analysis.sentences.results if analysis.sentences else SentenceResults(),
        slicings=slicings,
    )


def import_libraries() -> None:
    """Lets a worker import while the replicas are still at work."""
    import reslens.tasks.analysis.analyse
    import reslens.tasks.report.report_files  # noqa: F401
