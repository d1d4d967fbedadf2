"""A stored run with what a detector says of it. Earlier detectors' scores stay, each by name.

`detector` is the signal of the last one. In a run that has met several, each also has
`detector:NAME`, and the summary has their thresholds under `detectors`.
"""

from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from reslens.storage.records import SCORES, SENTENCE_SCORES, RunInfo, SentenceResults, StoredRun
from reslens.storage.run_summary import AppliedDetector, DetectorSource
from reslens.tasks.detector.detector import Detector


def with_detections(run: StoredRun, detector: Detector) -> StoredRun:
    detections = detector.detect(run.rows)
    known = dict(run.summary.detectors or _unnamed(run))
    name = _name_among(known, detector)
    scores, sentence_scores = run.scores, run.sentence_results.scores
    if len(known) == 1 and name not in known:  # the only one so far had no need of its name
        (earlier,) = known
        scores = _with_signal(scores, f"detector:{earlier}", run.detections)
        of_sentences = sentence_scores.filter(pc.field("signal") == "detector")
        sentence_scores = _with_signal(sentence_scores, f"detector:{earlier}", of_sentences)

    known.pop(name, None)  # so that it comes last
    known[name] = AppliedDetector(
        digest=detector.digest,
        run_id=detector.run_id,
        threshold=detector.threshold,
        flagged=pc.sum(detections.answers["flagged"]).as_py(),
    )
    summary = replace(run.summary, detectors=known, detector_source=_source_of(detector, run.info))
    sentence_scores = _with_signal(sentence_scores, "detector", detections.sentences)
    if summary.detector_signals:
        scores = _with_signal(scores, f"detector:{name}", detections.answers)
        sentence_scores = _with_signal(sentence_scores, f"detector:{name}", detections.sentences)
    by_sentence = replace(
        run.sentence_results, scores=sentence_scores, detections=detections.sentences
    )
    return replace(
        run,
        detections=detections.answers,
        scores=scores,
        summary=summary,
        sentence_results=by_sentence,
    )


def detectors_by_sentence(run: StoredRun) -> SentenceResults:
    """What of its sentence results no new grading changes."""
    results = run.sentence_results
    is_detectors = pc.field("signal").isin(["detector", *run.summary.detector_signals])
    return SentenceResults(
        scores=results.scores.filter(is_detectors), detections=results.detections
    )


def _source_of(detector: Detector, info: RunInfo) -> DetectorSource:
    return DetectorSource(
        run_id=detector.run_id,
        dataset=detector.dataset,
        method=detector.settings.get("method"),
        classifier=detector.classifier,
        features=detector.features,
        about=detector.about,
        threshold=detector.threshold,
        max_error=detector.max_error,
        recall=detector.recall,
        caveats=tuple(detector.caveats(info)),
    )


def _unnamed(run: StoredRun) -> dict[str, AppliedDetector]:
    """The detector of a stored run whose summary names none, under the id of its run."""
    if not len(run.detections):
        return {}
    source = run.summary.detector_source or DetectorSource()
    flagged = pc.sum(run.detections["flagged"]).as_py()
    applied = AppliedDetector(
        digest=None, run_id=source.run_id, threshold=source.threshold, flagged=flagged
    )
    return {source.run_id or "earlier": applied}


def _name_among(known: Mapping[str, AppliedDetector], detector: Detector) -> str:
    """A detector keeps the name that it had here. Another of the same name gets a number."""
    for name, applied in known.items():
        if applied.digest == detector.digest:
            return name
    name = stem = detector.name or detector.run_id
    number = 1
    while name in known:
        number += 1
        name = f"{stem}-{number}"
    return name


def _with_signal(scores: pa.Table, signal: str, source: pa.Table) -> pa.Table:
    """`scores` with the probabilities of `source` in place of any under that name."""
    by_sentence = "sentence" in scores.column_names
    keys = source.select(["example_id", "sentence"] if by_sentence else ["example_id"]).columns
    values = source["value" if "value" in source.column_names else "error_probability"]
    schema = SENTENCE_SCORES if by_sentence else SCORES
    added = pa.table([*keys, pa.repeat(signal, len(source)), values], schema=schema)
    return pa.concat_tables([scores.filter(pc.field("signal") != signal), added])
