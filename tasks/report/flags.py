"""What a detector flagged in a run: how many answers, how rightly, and the worst sentences."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, get_args

import pyarrow as pa

from reslens.storage.records import StoredRun
from reslens.tasks.analysis.last_analysis import answer_detections
from reslens.tasks.report.wording import counted, enumerated
from reslens.tasks.sentences.claims import Status, status_of

MOST_SHOWN = 10
_SENTENCE_KEYS = ["example_id", "sentence"]


@dataclass(frozen=True)
class Tally:
    """Flags against labels."""

    caught: int
    missed: int
    false_alarms: int
    passed: int  # correct, and not flagged

    def in_words(self, noun: str) -> str:
        wrong = counted(self.caught + self.missed, f"wrong {noun}")
        correct = counted(self.false_alarms + self.passed, f"correct {noun}")
        return (
            f"Of {wrong}, {self.caught:,} caught and {self.missed:,} missed. "
            f"{counted(self.false_alarms, 'false alarm')} among {correct}."
        )


@dataclass(frozen=True)
class Doubted:
    """A sentence, or a whole answer where the detector scores no sentences."""

    example_id: int
    sentence: int | None
    question: str
    text: str
    status: Status | None
    error_probability: float
    evidence: str | None


@dataclass(frozen=True)
class Flags:
    checked: int
    flagged: int | None  # None if the detector has no threshold
    statuses: dict[Status, int]  # how many sentences have each
    by_answer: Tally | None  # None without labels
    by_sentence: Tally | None  # None without marked spans
    doubted: int  # how many there are, of which `worst` has the first
    worst: list[Doubted]

    @property
    def headline(self) -> str:
        answers = counted(self.checked, "answer")
        if self.flagged is None:
            return f"{answers} checked, by a detector that has no threshold and flags nothing"
        return f"{self.flagged:,} of {answers} flagged"

    @property
    def findings(self) -> list[str]:
        """The sentences that follow the headline."""
        counts = [f"{n:,} {_AS_COUNTED.get(name, name)}" for name, n in self.statuses.items()]
        findings = [f"Sentences: {enumerated(counts)}."] if counts else []
        for noun, tally in (("answer", self.by_answer), ("sentence", self.by_sentence)):
            if tally:
                findings.append(tally.in_words(noun))
        return findings

    @property
    def heading_of_worst(self) -> str:
        noun = "answer" if self.worst[0].sentence is None else "sentence"
        kind = "doubtful" if self.flagged is None else "flagged"
        things = counted(self.doubted, f"{kind} {noun}")
        if len(self.worst) < self.doubted:
            return f"The worst {len(self.worst)} of {things}"
        return f"The {things}" + (", worst first" if self.doubted > 1 else "")


_AS_COUNTED = {"no_claim": "with no claim"}


def is_doubted(flagged: bool | None, error_probability: float) -> bool:
    """Without a threshold nothing is flagged, so what is likelier wrong than not stands in."""
    return error_probability > 0.5 if flagged is None else flagged


def flags_of(run: StoredRun) -> Flags:
    """Of a run that a detector was applied to."""
    predictions = run.rows.predictions.select(["example_id", "prompt", "emitted", "correct"])
    answers = predictions.join(answer_detections(run), "example_id", join_type="inner").to_pylist()
    sentences = _detected_sentences(run).to_pylist()
    statuses = Counter(map(_status, sentences))
    doubted = [
        row for row in sentences or answers if is_doubted(row["flagged"], row["error_probability"])
    ]
    doubted.sort(
        key=lambda row: (-row["error_probability"], row["example_id"], row.get("sentence"))
    )
    answer_of = {answer["example_id"]: answer for answer in answers}
    flags = [answer["flagged"] for answer in answers]
    has_marks = run.rows.predictions["spans"].null_count < len(predictions)
    return Flags(
        checked=len(answers),
        flagged=None if None in flags else sum(flags),
        statuses={name: statuses[name] for name in get_args(Status) if statuses[name]},
        by_answer=_tally(answers),
        by_sentence=_tally(sentences) if has_marks else None,
        doubted=len(doubted),
        worst=[_doubted(answer_of[row["example_id"]] | row) for row in doubted[:MOST_SHOWN]],
    )


def _detected_sentences(run: StoredRun) -> pa.Table:
    """Under a detector of whole answers, any that are stored are a classifier's of this run."""
    results = run.sentence_results
    by_detector = "detector" in results.scores["signal"].unique().to_pylist()
    detections = results.detections if by_detector else results.detections[:0]
    return run.rows.sentences.join(detections, _SENTENCE_KEYS, join_type="inner")


def _status(row: Mapping[str, Any]) -> Status | None:
    return status_of(row.get("claim"), row.get("contradiction"), row["flagged"])


def _tally(rows: Iterable[Mapping[str, Any]]) -> Tally | None:
    counts = Counter((row["correct"], row["flagged"]) for row in rows)
    tally = Tally(
        caught=counts[False, True],
        missed=counts[False, False],
        false_alarms=counts[True, True],
        passed=counts[True, False],
    )
    return None if tally == Tally(0, 0, 0, 0) else tally


def _doubted(row: Mapping[str, Any]) -> Doubted:
    return Doubted(
        example_id=row["example_id"],
        sentence=row.get("sentence"),
        question=row["prompt"],
        text=row.get("text", row["emitted"]),
        status=_status(row),
        error_probability=row["error_probability"],
        evidence=row.get("evidence"),
    )
