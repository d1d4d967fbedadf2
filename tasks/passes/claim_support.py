"""Sentences in, and for each its claim, how far the context entails it, and the evidence."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from reslens.tasks.models.entailment import Entailed, EntailmentModel, TextPair
from reslens.tasks.sentences.claims import Claim, NoClaimProbe, claims_of
from reslens.tasks.sentences.evidence import ContextParts, Evidence
from reslens.tasks.sentences.splitting import TextSpan

TRUNCATED = (
    "{count:,} sentences were longer, with their part of the context, than the entailment model "
    "reads, and were cut short"
)
# Where a claim's closest parts entail it with this probability, its window is not read.
_SETTLED = 0.9


class SplitAnswer(NamedTuple):
    text: str
    spans: Sequence[TextSpan]  # its sentences
    context: str
    question: str


@dataclass(frozen=True)
class Support:
    """Of one sentence. The probabilities are None without a claim, or without a model."""

    claim: str  # empty if it claims nothing
    evidence: Evidence | None = None
    non_entailment: float | None = None
    contradiction: float | None = None
    truncated: bool = False

    @property
    def columns(self) -> dict[str, Any]:
        """Those of the table `sentences`."""
        names = ("evidence", "evidence_start_char", "evidence_end_char")
        return dict(zip(names, self.evidence or (), strict=False)) | {
            "claim": self.claim,
            "non_entailment": self.non_entailment,
            "contradiction": self.contradiction,
        }


class _Sought(NamedTuple):
    """A claim, and the parts of its context from which it may follow."""

    claim: Claim
    parts: ContextParts
    closest: list[int]
    window: list[int]

    def pair(self, chosen: list[int]) -> TextPair:
        is_yes_or_no = self.claim.affirms is not None
        hypothesis = self.claim.question.rstrip("?") if is_yes_or_no else self.claim.text
        return TextPair(self.parts.joined(chosen), hypothesis)


def support_of(answers: Sequence[SplitAnswer], model: EntailmentModel | None) -> list[Support]:
    """One for each sentence of each answer.

    A claim is read against the few parts of the context that cover its words. If they leave doubt,
    it is read again against a window of all the parts that bear on it.
    """
    sought = _sought(answers, model)
    readings: list[list[Entailed]] = [[] for _ in sought]
    if model:
        _read(model, [(one, one.closest) for one in sought], readings)
        windows = [
            [] if _is_settled(one, so_far) else one.window
            for one, so_far in zip(sought, readings, strict=True)
        ]
        _read(model, list(zip(sought, windows, strict=True)), readings)
    return [
        _support(one, of_claim)
        if model
        else Support(one.claim.text, one.parts.passage(one.closest))
        for one, of_claim in zip(sought, readings, strict=True)
    ]


def whole_sentence_support(
    answers: Sequence[SplitAnswer], model: EntailmentModel | None
) -> list[Support]:
    """Sentence rule 1: each is read as it is written, against its closest parts alone."""
    parts_of = lru_cache(1)(ContextParts)
    supports, pairs = [], []
    for text, spans, context, _ in answers:
        parts = parts_of(context)
        for sentence in (text[start:end] for start, end in spans):
            supports.append(Support(sentence, parts.passage(parts.closest(sentence)[:1])))
            pairs.append(TextPair(parts.premise(sentence), sentence))
    if model is None:
        return supports
    return [_with_reading(*pair) for pair in zip(supports, model(pairs), strict=True)]


def _sought(answers: Sequence[SplitAnswer], model: EntailmentModel | None) -> list[_Sought]:
    parts_of = lru_cache(1)(ContextParts)  # a context's answers come together
    no_claim_odds = None
    if model and model.files.revision == NoClaimProbe.shipped().model_revision:
        no_claim_odds = partial(_no_claim_odds, model)
    sought = []
    for text, spans, context, question in answers:
        parts = parts_of(context)
        for claim in claims_of(text, spans, question, no_claim_odds):
            window = parts.window(claim.text, question) if claim.text and model else []
            sought.append(_Sought(claim, parts, parts.closest(claim.text), window))
    return sought


def _no_claim_odds(model: EntailmentModel, clauses: Sequence[str]) -> list[float]:
    probe = NoClaimProbe.shipped()
    states = model.mean_states(clauses, probe.layer) if clauses else ()
    return [float(state @ probe.weights) + probe.offset for state in states]


def _read(
    model: EntailmentModel,
    premises: Sequence[tuple[_Sought, list[int]]],
    readings: Sequence[list[Entailed]],
) -> None:
    """Adds a reading for each claim that is given any parts."""
    pairs = {index: one.pair(chosen) for index, (one, chosen) in enumerate(premises) if chosen}
    for index, reading in zip(pairs, model(list(pairs.values())), strict=True):
        if premises[index][0].claim.affirms is False:  # it holds where its question is contradicted
            reading = reading._replace(
                probability=reading.contradiction, contradiction=reading.probability
            )
        readings[index].append(reading)


def _is_settled(sought: _Sought, readings: Sequence[Entailed]) -> bool:
    has_no_more = len(sought.window) == len(sought.closest)
    return has_no_more or any(reading.probability >= _SETTLED for reading in readings)


def _support(sought: _Sought, readings: Sequence[Entailed]) -> Support:
    if not sought.claim.text:
        return Support("")
    if not readings:  # the context is empty
        return Support(sought.claim.text, non_entailment=1.0, contradiction=0.0)
    support = Support(sought.claim.text, sought.parts.passage(sought.closest))
    return _with_reading(support, readings[-1])


def _with_reading(support: Support, reading: Entailed) -> Support:
    return replace(
        support,
        non_entailment=1 - reading.probability,
        contradiction=reading.contradiction,
        truncated=reading.truncated,
    )
