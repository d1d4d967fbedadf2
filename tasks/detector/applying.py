"""A stored run with what a detector says of it. Earlier detectors' scores stay, each by name.

`detector` is the signal of the last one. In a run that has met several, each also has
`detector:NAME`, and the summary has their thresholds under `detectors`.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from reslens.storage.records import SCORES, SENTENCE_SCORES, SentenceResults, StoredRun
from reslens.tasks.analysis.last_analysis import detector_signals
from reslens.tasks.detector.detector import Detector


def with_detections(run: StoredRun, detector: Detector) -> StoredRun:
    detections = detector.detect(run.rows)
    known = dict(run.summary.get("detectors") or _unnamed(run))
    name = _name_among(known, detector)
    scores, sentence_scores = run.scores, run.sentence_results.scores
    if len(known) == 1 and name not in known:  # the only one so far had no need of its name
        (earlier,) = known
        scores = _with_signal(scores, f"detector:{earlier}", run.detections)
        of_sentences = sentence_scores.filter(pc.field("signal") == "detector")
        sentence_scores = _with_signal(sentence_scores, f"detector:{earlier}", of_sentences)

    known.pop(name, None)  # so that it comes last
    known[name] = {
        "digest": detector.digest,
        "run_id": detector.run_id,
        "threshold": detector.threshold,
        "flagged": pc.sum(detections.answers["flagged"]).as_py(),
    }
    summary = run.summary | {"detectors": known}
    sentence_scores = _with_signal(sentence_scores, "detector", detections.sentences)
    if detector_signals(summary):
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
    is_detectors = pc.field("signal").isin(["detector", *detector_signals(run.summary)])
    return SentenceResults(
        scores=results.scores.filter(is_detectors), detections=results.detections
    )


def _unnamed(run: StoredRun) -> dict[str, dict[str, Any]]:
    """The detector that an earlier release applied, if any, under the id of its run."""
    if not len(run.detections):
        return {}
    source = run.summary.get("detector_source") or {}
    facts = {"run_id": source.get("run_id"), "threshold": source.get("threshold")}
    facts |= {"digest": None, "flagged": pc.sum(run.detections["flagged"]).as_py()}
    return {source.get("run_id") or "earlier": facts}


def _name_among(known: Mapping[str, Mapping[str, Any]], detector: Detector) -> str:
    """A detector keeps the name that it had here. Another of the same name gets a number."""
    for name, facts in known.items():
        if facts["digest"] == detector.digest:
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
