"""A run's last step: tables in, metrics and files out. It never sees the database."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from reslens.storage.records import METRICS, SCORES, StoredRun
from reslens.tasks.detector.detector import Detector
from reslens.tasks.methods.registry import method_of
from reslens.tasks.methods.troubles import troubles
from reslens.tasks.report.wording import shareable


@dataclass(frozen=True)
class Aggregated:
    metrics: pa.Table
    summary: dict[str, Any]
    detections: pa.Table
    files: dict[str, bytes]
    scores: pa.Table


def aggregate(run: StoredRun, detector: Detector | None = None) -> Aggregated:
    """Without a detector, the run keeps what an earlier one said."""
    # Imported here, so that a driver can name this task without scikit-learn and matplotlib.
    from reslens.tasks.report.contents import generation_report, run_report

    rows, free_text = run.rows, method_of(run.info).free_text
    if detector and len(rows.predictions):
        detect = detector.score_tokens if free_text else detector.score_answers
        run = detected_by(detector, replace(run, detections=detect(rows)))
    source = run.summary.get("detector_source")
    if not free_text:
        from reslens.tasks.analysis.analyse import analyse

        analysis = analyse(run, source and source["max_error"])
        metrics, scores, summary = analysis.metrics, analysis.scores, analysis.summary()
        files = run_report(run, analysis)
    else:
        metrics, scores = METRICS.empty_table(), SCORES.empty_table()
        files = generation_report(run)
        summary = {"scored": len(rows.predictions), "skipped": len(rows.skipped)}
        summary["tokens"] = len(rows.tokens)
    reasons = Counter(reason.partition(":")[0] for reason in rows.skipped["reason"].to_pylist())
    summary["skip_reasons"] = dict(reasons.most_common())
    flags = run.detections["flagged"].drop_null().to_pylist()
    summary["flagged"], summary["detector_source"] = sum(flags) if flags else None, source
    return Aggregated(metrics, summary | troubles(run), run.detections, files, scores)


def detected_by(detector: Detector, run: StoredRun) -> StoredRun:
    """The run with what its report must know of the detector, also once that file is gone."""
    facts = {name: getattr(detector, name) for name in ("run_id", "threshold", "max_error")}
    facts |= {"dataset": shareable(detector.dataset), "caveats": detector.caveats(run.info)}
    facts |= {"features": list(detector.features), "method": detector.settings.get("method")}
    return replace(run, summary=run.summary | {"detector_source": facts})


def import_libraries() -> None:
    """Lets a worker import while the replicas are still at work."""
    import reslens.tasks.analysis.analyse
    import reslens.tasks.report.contents  # noqa: F401
