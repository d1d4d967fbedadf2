"""The labelled sets behind the ready detector, and an entailment model that keeps its outputs."""

import hashlib
import json
import random
import sqlite3
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reslens.storage.records import Rows
from reslens.tasks.data.contexts import context_text
from reslens.tasks.data.example import Example
from reslens.tasks.models.entailment import (
    Entailed,
    EntailmentModel,
    TextPair,
    locate_entailment_model,
)
from reslens.tasks.signals.claim_features import Claims
from reslens.tasks.stats.arrays import Bools, Ints
from reslens.workflows.service.answer_rows import claim_rows

ENTAILMENT_MODEL = "MoritzLaurer/DeBERTa-v3-base-mnli-fever-anli"
FOLDS = 5
MOST_IN_A_GROUP = 10  # of SummEdits' edits of one summary
_KEPT_AT_ONCE = 64


class Part(NamedTuple):
    file: str
    family: str
    n_groups: int  # that the entailment model reads: the first of a seeded order


PARTS = {
    "qa": Part("ragtruth/qa.jsonl", "RAGTruth", 30),
    "summary": Part("ragtruth/summary.jsonl", "RAGTruth", 44),
    "data2txt": Part("ragtruth/data2txt.jsonl", "RAGTruth", 15),
    "scitldr": Part("summedits/scitldr.jsonl", "SummEdits", 17),
    "sales_email": Part("summedits/sales_email.jsonl", "SummEdits", 21),
    "qmsumm": Part("summedits/qmsumm.jsonl", "SummEdits", 16),
    "wow_dev": Part("begin/wow_dev.jsonl", "BEGIN", 333),
}


@dataclass(frozen=True)
class Labelled:
    part: str
    group: int  # its place in the part's seeded order
    context: str
    question: str
    response: str
    wrong: bool
    wrong_spans: list[tuple[int, int]] | None  # None where only the answer has a label

    @property
    def family(self) -> str:
        return PARTS[self.part].family

    @property
    def fold(self) -> int:
        return self.group % FOLDS

    @property
    def is_sampled(self) -> bool:
        return self.group < PARTS[self.part].n_groups


def labelled_answers(inputs: Path) -> list[Labelled]:
    """In an order of which any beginning is a sample of every part."""
    answers = []
    for name, part in PARTS.items():
        if not (inputs / part.file).exists():
            raise SystemExit(f"{inputs / part.file} is missing; see docs/reference/findings.md")
        groups = defaultdict(list)
        for line in (inputs / part.file).read_text("utf-8").splitlines():
            row = json.loads(line)
            groups[str(row.get("source_id", row.get("group")))].append(row)
        keys = sorted(groups)
        random.Random(0).shuffle(keys)
        for number, key in enumerate(keys):
            rows = groups[key]
            if len(rows) > MOST_IN_A_GROUP:
                rows = random.Random(key).sample(rows, MOST_IN_A_GROUP)
            answers += [_labelled(name, number, row) for row in rows]
    return sorted(answers, key=lambda one: (one.group + 0.5) / PARTS[one.part].n_groups)


def _labelled(part: str, group: int, row: dict[str, Any]) -> Labelled:
    spans = [(span["start"], span["end"]) for span in row["spans"]] if "spans" in row else None
    wrong = not row["correct"] if spans is None else bool(spans)
    context = context_text(row["context"]) or ""
    return Labelled(part, group, context, row["question"], row["response"], wrong, spans)


def cases(file: Path) -> list[Labelled]:
    """Model-written answers, each with the sentences that should be flagged, to test with alone."""
    answers = []
    for number, line in enumerate(file.read_text("utf-8").splitlines()):
        row = json.loads(line)
        response, context = row["response"], context_text(row["context"]) or ""
        starts = map(response.index, row["unsupported"])
        spans = [
            (at, at + len(quote)) for at, quote in zip(starts, row["unsupported"], strict=True)
        ]
        question = row.get("question") or ""
        answers.append(
            Labelled(row["kind"], number, context, question, response, bool(spans), spans)
        )
    return answers


@dataclass(frozen=True)
class Judged:
    """The sentences of labelled answers, as a verifier's detector reads them."""

    answers: Sequence[Labelled]
    rows: Rows
    claims: Claims
    answer: Ints  # (sentence,) its index in `answers`
    wrong: Bools  # (sentence,) by its spans, or else as its answer is

    @staticmethod
    def of(answers: Sequence[Labelled], model: EntailmentModel | None) -> "Judged":
        examples = [
            Example(example_id=0, prompt=one.question, response=one.response, context=one.context)
            for one in answers
        ]
        rows = claim_rows(examples, model)
        wrong = []
        for row in rows.sentences.to_pylist():
            one, start, end = answers[row["example_id"]], row["start_char"], row["end_char"]
            spans = [(start, end)] * one.wrong if one.wrong_spans is None else one.wrong_spans
            wrong.append(any(first < end and last > start for first, last in spans))
        claims, answer = Claims.of(rows.sentences, rows.predictions), rows.sentences["example_id"]
        return Judged(answers, rows, claims, answer.to_numpy(), np.array(wrong))

    def by_sentence(self, name: str) -> NDArray[Any]:
        """(sentence,) an attribute of its answer."""
        return np.array([getattr(one, name) for one in self.answers])[self.answer]


class KeptEntailment(EntailmentModel):
    """Keeps each output in a file, so that a benchmark resumes. It loads only if it must."""

    def __init__(self, file: Path, dtype: str) -> None:
        self.files = locate_entailment_model(ENTAILMENT_MODEL, False)
        self._dtype, self._is_loaded = dtype, False
        file.parent.mkdir(parents=True, exist_ok=True)
        self._kept = sqlite3.connect(file, timeout=60)
        self._kept.execute("CREATE TABLE IF NOT EXISTS kept (key TEXT PRIMARY KEY, value BLOB)")

    def __call__(self, pairs: Sequence[TextPair]) -> list[Entailed]:
        return [
            Entailed(bool(holds), float(probability), float(contradiction))
            for holds, probability, contradiction in self._outputs(pairs, super().__call__)
        ]

    def mean_states(self, texts: Sequence[str], layer: int) -> NDArray[np.float32]:
        compute = super().mean_states
        keys = [(layer, text) for text in texts]
        states = self._outputs(keys, lambda new: compute([text for _, text in new], layer))
        return np.array(states)

    def _outputs(
        self, inputs: Sequence[Any], compute: Callable[[list[Any]], Any]
    ) -> list[NDArray[np.float32]]:
        keys = {one: hashlib.sha256(json.dumps(one).encode()).hexdigest()[:24] for one in inputs}
        new = [one for one, key in keys.items() if not self._find(key)]
        if new and not self._is_loaded:
            super().__init__(self.files, "cpu", self._dtype)
            self._is_loaded = True
        for start in range(0, len(new), _KEPT_AT_ONCE):
            batch = new[start : start + _KEPT_AT_ONCE]
            values = [row.tobytes() for row in np.array(compute(batch), np.float32)]
            with self._kept:
                rows = zip(map(keys.get, batch), values, strict=True)
                self._kept.executemany("INSERT OR REPLACE INTO kept VALUES (?, ?)", rows)
        return [np.frombuffer(self._find(keys[one])[0], np.float32) for one in inputs]

    def _find(self, key: str) -> Any:
        return self._kept.execute("SELECT value FROM kept WHERE key = ?", [key]).fetchone()
