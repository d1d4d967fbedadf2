"""A run's last step: tables in, metrics and files out. It never sees the database."""

from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from reslens.storage.records import METRICS, SCORES, SentenceResults, StoredRun
from reslens.tasks.detector.applying import with_detections
from reslens.tasks.detector.detector import Detector
from reslens.tasks.methods.all_methods import method_of
from reslens.tasks.methods.diagnosis import diagnose
from reslens.tasks.report.wording import shareable

if TYPE_CHECKING:
    from reslens.tasks.analysis.slices import Slicing


@dataclass(frozen=True)
class Aggregated:
    metrics: pa.Table
    summary: dict[str, Any]
    detections: pa.Table
    files: dict[str, bytes]
    scores: pa.Table
    sentence_results: SentenceResults = field(default_factory=SentenceResults)
    slicings: tuple["Slicing", ...] = ()  # for each column of `StoredRun.sliced_by`


def aggregate(run: StoredRun, detector: Detector | None = None) -> Aggregated:
    """Without a detector, the run keeps what an earlier one said."""
    # Imported here, so that a driver can name this task without scikit-learn and matplotlib.
    from reslens.tasks.report.report_files import generation_report, run_report

    rows, free_text = run.rows, method_of(run.info).free_text
    if detector and len(rows.predictions):
        if free_text:
            run = replace(run, detections=detector.score_tokens(rows))
        else:
            run = with_detections(run, detector)
        run = detected_by(detector, run)
    if free_text:
        counts = {"scored": len(rows.predictions), "skipped": len(rows.skipped)}
        summary = counts | {"tokens": len(rows.tokens)} | _common_summary(run)
        files = generation_report(run)
        return Aggregated(
            METRICS.empty_table(), summary, run.detections, files, SCORES.empty_table()
        )

    from reslens.tasks.analysis.analyse import analyse
    from reslens.tasks.analysis.slices import slicings_of

    source = run.summary.get("detector_source")
    analysis = analyse(run, source["max_error"] if source else None)
    summary = analysis.summary() | _common_summary(run)
    slicings = slicings_of(run, analysis)
    files = run_report(run, analysis, slicings)
    by_sentence = analysis.sentences.results if analysis.sentences else SentenceResults()
    return Aggregated(
        analysis.metrics, summary, run.detections, files, analysis.scores, by_sentence, slicings
    )


def _common_summary(run: StoredRun) -> dict[str, Any]:
    reasons = Counter(reason.partition(":")[0] for reason in run.rows.skipped["reason"].to_pylist())
    flags = run.detections["flagged"].drop_null().to_pylist()
    return {
        "skip_reasons": dict(reasons.most_common()),
        "flagged": sum(flags) if flags else None,
        "detector_source": run.summary.get("detector_source"),
        "detectors": run.summary.get("detectors") or {},
        "written_by": run.info.settings.get("server_model"),
        **asdict(diagnose(run)),
    }


def detected_by(detector: Detector, run: StoredRun) -> StoredRun:
    """The run with what its report must know of the detector, also once that file is gone."""
    names = ("run_id", "threshold", "max_error", "recall", "classifier", "about")
    facts = {name: getattr(detector, name) for name in names}
    facts |= {"dataset": shareable(detector.dataset), "caveats": detector.caveats(run.info)}
    facts |= {"features": list(detector.features), "method": detector.settings.get("method")}
    earlier = run.summary.get("detector_source")
    if earlier and earlier["run_id"] != detector.run_id and method_of(run.info).free_text:
        facts["replaces"] = earlier["run_id"]  # a generation has no scores to keep them in
    return replace(run, summary=run.summary | {"detector_source": facts})


def import_libraries() -> None:
    """Lets a worker import while the replicas are still at work."""
    import reslens.tasks.analysis.analyse
    import reslens.tasks.report.report_files  # noqa: F401
