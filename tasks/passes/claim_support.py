"""Sentences in, and for each its claim, how far the context entails it, and the evidence."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import count, groupby
from statistics import fmean
from typing import Any, NamedTuple

from reslens.tasks.models.entailment import Entailed, EntailmentModel, TextPair
from reslens.tasks.sentences.claims import Claim, NoClaimProbe, claims_of
from reslens.tasks.sentences.evidence import ContextParts, Evidence
from reslens.tasks.sentences.splitting import TextSpan

# Where a claim's closest parts entail it with this probability, its window is not read.
_SETTLED = 0.9
_MAX_CLAIM_BYTES = 700  # a longer one is judged in pieces, each against its own evidence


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
    claim_probability: float | None = None

    @property
    def columns(self) -> dict[str, Any]:
        """Those of the table `sentences`."""
        names = ("evidence", "evidence_start_char", "evidence_end_char")
        return dict(zip(names, self.evidence or (), strict=False)) | {
            "claim": self.claim,
            "non_entailment": self.non_entailment,
            "contradiction": self.contradiction,
            "claim_probability": self.claim_probability,
        }


class _Sought(NamedTuple):
    """A claim, or a piece of a very long one, and the parts from which it may follow."""

    sentence: int  # counts those of all the answers
    claim: Claim
    parts: ContextParts
    closest: list[int]
    window: list[int]

    def pair(self, chosen: list[int]) -> TextPair:
        return TextPair(self.parts.joined(chosen), self.claim.hypothesis)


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
    supports = []
    for _, pieces in groupby(zip(sought, readings, strict=True), lambda pair: pair[0].sentence):
        judged = [_support(one, of_piece, model is not None) for one, of_piece in pieces]
        worst = max(judged, key=lambda support: support.non_entailment or 0)
        supports.append(replace(worst, claim=" ".join(support.claim for support in judged)))
    return supports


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
    sought, numbers = [], count()
    for text, spans, context, question in answers:
        parts = parts_of(context)
        for claim, number in zip(
            claims_of(text, spans, question, no_claim_odds), numbers, strict=False
        ):
            for piece in _pieces(claim):
                window = parts.window(piece.text, question) if piece.text and model else []
                sought.append(_Sought(number, piece, parts, parts.closest(piece.text), window))
    return sought


def _pieces(claim: Claim) -> list[Claim]:
    n_pieces = math.ceil(len(claim.statement.encode()) / _MAX_CLAIM_BYTES)
    if n_pieces <= 1:
        return [claim]
    width = len(claim.statement) // n_pieces + 40  # so that no few words are left over
    return [Claim(piece) for piece in textwrap.wrap(claim.statement, width)]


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


def _support(sought: _Sought, readings: Sequence[Entailed], has_model: bool) -> Support:
    """The reading that entails it most decides, with the mean of the readings' contradiction."""
    if not sought.claim.text:
        return Support("", claim_probability=sought.claim.probability)
    support = Support(sought.claim.text, sought.parts.passage(sought.closest))
    if not has_model:
        return support
    if not readings:  # the context is empty
        return replace(support, non_entailment=1.0, contradiction=0.0)
    deciding = max(readings, key=lambda reading: reading.probability)
    contradiction = fmean(reading.contradiction for reading in readings)
    return _with_reading(support, deciding._replace(contradiction=contradiction))


def _with_reading(support: Support, reading: Entailed) -> Support:
    return replace(
        support, non_entailment=1 - reading.probability, contradiction=reading.contradiction
    )
