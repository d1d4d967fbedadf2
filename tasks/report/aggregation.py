"""A run's last step: tables in, metrics and files out. It never sees the database."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from reslens.storage.records import METRICS, StoredRun
from reslens.tasks.detector.detector import Detector


@dataclass(frozen=True)
class Aggregated:
    metrics: pa.Table
    summary: dict[str, Any]
    detections: pa.Table
    files: dict[str, bytes]


def aggregate(run: StoredRun, detector: Detector | None = None) -> Aggregated:
    """Without a detector, the run keeps what an earlier one said."""
    # Imported here, so that a driver can name this task without scipy and matplotlib.
    from reslens.tasks.report.contents import generation_report, run_report

    rows = run.rows
    if detector and len(rows.predictions):
        detect = detector.score_answers if run.info.kind == "score" else detector.score_tokens
        run = replace(run, detections=detect(rows))
    if run.info.kind == "score":
        from reslens.tasks.analysis.analyse import analyse

        analysis = analyse(run)
        metrics, summary, files = analysis.metrics, analysis.summary(), run_report(run, analysis)
    else:
        metrics, files = METRICS.empty_table(), generation_report(run)
        summary = {"scored": len(rows.predictions), "skipped": len(rows.skipped)}
        summary["tokens"] = len(rows.tokens)
    reasons = Counter(reason.partition(":")[0] for reason in rows.skipped["reason"].to_pylist())
    summary["skip_reasons"] = dict(reasons.most_common())
    flags = run.detections["flagged"].drop_null().to_pylist()
    summary["flagged"] = sum(flags) if flags else None
    return Aggregated(metrics, summary, run.detections, files)


def import_libraries() -> None:
    """Lets a worker import while the replicas are still at work."""
    import reslens.tasks.analysis.analyse
    import reslens.tasks.report.contents  # noqa: F401
