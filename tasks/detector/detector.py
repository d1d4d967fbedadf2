"""A saved probability of error, applied to new rows. It needs no scikit-learn, scipy or torch."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from reslens.core.errors import InputError
from reslens.storage.records import DETECTIONS, SENTENCE_DETECTIONS, Rows, RunInfo
from reslens.storage.run_settings import RunSettings
from reslens.tasks.classify.features import Features
from reslens.tasks.detector.detector_file import FORMAT_VERSION, DetectorFile, StoredScorer
from reslens.tasks.detector.requirements import (
    check_passes,
    describe_lens,
    describe_model,
    options_of,
    settings_in_use,
    warnings_about_settings,
)
from reslens.tasks.detector.scorer import Scorer, sets_read
from reslens.tasks.detector.sentence_flags import (
    Detections,
    ScoredSentences,
    answer_detections,
    by_share_of_worst,
    by_worst_sentence,
)
from reslens.tasks.methods.all_methods import method_of
from reslens.tasks.signals.claim_features import Claims
from reslens.tasks.signals.signals import signals_of
from reslens.tasks.signals.traces import Traces
from reslens.tasks.stats.arrays import Floats
from reslens.tasks.stats.linear import pooled, probability_of

READY_DETECTOR = Path(__file__).with_name("ready.json")
# The fields that a detector and its file have in common.
_FACTS = (
    *("model", "model_revision", "n_layers", "settings", "run_id", "dataset"),
    *("threshold", "max_error", "recall", "classifier", "fitted_to", "about", "format_version"),
)


@dataclass(frozen=True, eq=False)
class Detector:
    """Gives each answer of one model its probability of being wrong, and each sentence too.

    Answers whose probability is over `threshold` are flagged. On data like that of the run
    `run_id`, at most `max_error` of the others are wrong, or at least `recall` of the wrong ones
    are flagged. Each is None for a detector that makes no such promise.
    """

    model: str
    model_revision: str
    n_layers: int
    settings: dict[str, Any]
    run_id: str
    dataset: str
    threshold: float | None
    max_error: float | None
    of_answers: Scorer = field(repr=False)
    of_sentences: Scorer | None = field(repr=False, default=None)
    recall: float | None = None
    classifier: str | None = None  # such as "control+attention"; formats 1 and 2 do not say
    # The ids of all the runs that it was fitted to, and of those that they were graded from.
    fitted_to: tuple[str, ...] = field(repr=False, default=())
    about: str = field(repr=False, default="")  # for people, such as whose labels it learned from
    name: str = ""  # of its file, without the ending
    format_version: int = field(repr=False, default=FORMAT_VERSION)  # a copy keeps its file's

    @property
    def features(self) -> tuple[str, ...]:
        of_sentences = self.of_sentences.features if self.of_sentences else ()
        return tuple(dict.fromkeys(self.of_answers.features + of_sentences))

    @property
    def uses_probes(self) -> bool:
        scorers = filter(None, (self.of_answers, self.of_sentences))
        return any(scorer.state_probes for scorer in scorers)

    @property
    def needs_context(self) -> bool:
        return "without_context" in self._reads or not self.reads_model

    @property
    def reads_model(self) -> bool:
        """If not, it serves the answers of any model, and `model` is only a run's default."""
        by_claims = self.of_sentences is not None and self.of_sentences.reads_only_claims
        return not (by_claims and self.of_answers.features == ("worst_sentence",))

    @property
    def digest(self) -> str:
        """The same for every copy of it."""
        # Stored runs know a detector by this, so what only format 4 has stays out of it.
        newer: Any = {"word_weights": True, "sentences": {"word_weights"}}
        return hashlib.sha256(self._file().model_dump_json(exclude=newer).encode()).hexdigest()[:12]

    @cached_property
    def _reads(self) -> set[str]:
        return sets_read(self.features, self.n_layers)

    @property
    def _pools_sentences(self) -> bool:
        return "pooled_sentences" in self.of_answers.features

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Detector":
        """The text "ready" is the detector that comes with reslens, and "./ready" a file."""
        path = READY_DETECTOR if path == "ready" else path
        file = DetectorFile.read(Path(path))
        return cls(
            **{name: getattr(file, name) for name in _FACTS},
            of_answers=file.scorer(),
            of_sentences=file.sentences.scorer() if file.sentences else None,
            name=Path(path).stem,
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        self._file().write(Path(path))

    def _file(self) -> DetectorFile:
        return DetectorFile(
            format="reslens-detector",
            **{name: getattr(self, name) for name in _FACTS},
            **dict(StoredScorer.of(self.of_answers)),
            sentences=StoredScorer.of(self.of_sentences) if self.of_sentences else None,
        )

    def run_options(self) -> dict[str, Any]:
        """The options of `run` that it needs, beside `model`. None of them is a default."""
        return options_of(settings_in_use(self.settings, self._reads), self.model_revision)

    def check(
        self, model: str, model_revision: str, n_layers: int, settings: Mapping[str, Any]
    ) -> list[str]:
        """Refuse another model or lens, and return a warning for each setting that differs.

        One model can have two names, so revisions decide where both are known (not empty).
        """
        if not self.reads_model:
            check_passes(self.settings, settings, self._reads)
            return []
        if model_revision and self.model_revision:
            is_same_model = model_revision == self.model_revision
        else:
            is_same_model = model == self.model
        if not is_same_model or n_layers != self.n_layers:
            raise InputError(
                "the detector was made for "
                f"{describe_model(self.model, self.model_revision, self.n_layers)}, not for "
                f"{describe_model(model, model_revision, n_layers)}; "
                "make one from a run of this model with `reslens calibrate`"
            )
        made_under, used_under = self.settings.get("lens"), settings.get("lens")
        if made_under != used_under:
            raise InputError(
                f"the detector was made under {describe_lens(made_under)}, and is used under "
                f"{describe_lens(used_under)}; "
                "give the same --lens, or make another with `reslens calibrate`"
            )
        check_passes(self.settings, settings, self._reads)
        return warnings_about_settings(self.settings, settings)

    def caveats(self, run: RunInfo) -> list[str]:
        """Why its numbers on `run` may mislead. Another model or lens is refused."""
        settings = run.settings
        graded_from = self.settings.get("graded_from")
        if graded_from:
            # A graded run's settings name its method, where another run's may only imply it.
            settings = settings | {"method": method_of(run).name}
        caveats = self.check(run.model, run.model_revision, run.n_layers, settings)
        # Grading gives the same answers a new run id.
        ids_of_answers = {run.run_id, run.settings.graded_from} - {None}
        if ids_of_answers & {self.run_id, graded_from, *self.fitted_to}:
            caveats.append("the detector was fitted to these very answers, which flatters it")
        return caveats

    def detect(self, rows: Rows) -> Detections:
        """Of each answer that has tokens, and of its sentences. None depends on another answer."""
        if self.of_sentences and not self.reads_model:
            claims = Claims.of(rows.sentences, rows.predictions)
            log_odds = claims.settled(self.of_sentences.log_odds_of_claims(claims))
            example_ids = rows.sentences["example_id"].to_numpy()
            scored = ScoredSentences.of(example_ids, rows.sentences, log_odds)
            return by_worst_sentence(scored, self.threshold)
        answers = Traces.of(rows, self.n_layers).under(RunSettings.of(self.settings))
        by_sentence = self._pools_sentences or len(rows.sentences)
        if not (self.of_sentences and by_sentence and len(answers)):
            detections = self._detections(answers)
            return Detections(detections, SENTENCE_DETECTIONS.empty_table())
        sentences, log_odds_of_answers = self._read(answers, self.of_sentences)
        if self.format_version < 4:
            return by_share_of_worst(sentences, log_odds_of_answers, self.threshold)
        return by_worst_sentence(sentences.with_worst_at(log_odds_of_answers), self.threshold)

    def _read(self, answers: Traces, of_sentences: Scorer) -> tuple[ScoredSentences, Floats]:
        """The sentences, and the answers' own log-odds."""
        traces = answers.sentence_by_sentence()
        assert traces.sentences is not None
        log_odds = of_sentences.log_odds(traces)
        if traces.claims and self.format_version >= 4:
            log_odds = traces.claims.settled(log_odds)
        sentences = ScoredSentences.of(traces.example_ids, traces.sentences, log_odds)
        given: Features = {
            "pooled_sentences": pooled(log_odds, traces.answer_of_unit, len(answers)),
            "worst_sentence": sentences.worst,
        }
        return sentences, self.of_answers.log_odds(answers, given)

    def score_answers(self, rows: Rows) -> pa.Table:
        """One row of `records.DETECTIONS` for each answer, with a null position."""
        return self.detect(rows).answers

    def _detections(self, traces: Traces) -> pa.Table:
        if not len(traces):
            return DETECTIONS.empty_table()
        probability = probability_of(self.of_answers.log_odds(traces))
        return answer_detections(traces.example_ids, probability, self.threshold)


DetectorLike = Detector | str | os.PathLike[str] | None


def as_detector(detector: DetectorLike) -> Detector | None:
    if detector is None or isinstance(detector, Detector):
        return detector
    return Detector.load(detector)


def score_table(info: RunInfo, rows: Rows, detector: Detector | None) -> pa.Table:
    """A row for each row of `predictions`, with the signals that it lacks and the detector's.

    No number depends on a label or on the other answers.
    """
    traces = Traces.of_run(info, rows)
    columns: dict[str, Any] = {}
    for name, score in signals_of(traces).items():
        if name not in rows.predictions.column_names:
            columns[name] = pa.array(score, from_pandas=True)  # NaN is null
    detections = detector.score_answers(rows) if detector else None
    for name in ("error_probability", "flagged"):
        unknown = pa.nulls(len(traces), DETECTIONS.field(name).type)
        columns[name] = unknown if detections is None else detections[name]
    # A reply that was cut off while thinking has no tokens, and so a row of nulls.
    ids = rows.predictions["example_id"]
    scored = pa.table(columns).take(pc.index_in(ids, pa.array(traces.example_ids)))
    return scored.add_column(0, "example_id", ids)
