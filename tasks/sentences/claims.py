"""What each sentence of an answer claims, if anything.

A linear probe on an entailment model's hidden states tells the clauses that claim nothing, such as
greetings, refusals and lines that introduce a list. `make detector` fits it.
"""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from reslens.tasks.sentences.markdown import PlainSentence, plain_sentences
from reslens.tasks.sentences.splitting import TextSpan
from reslens.tasks.sentences.words import content_stems, is_number, words_of

NO_CLAIM_PROBE = Path(__file__).with_name("no_claim.json")
# Log-odds that a clause claims nothing. Leaving out only a part of a sentence takes more.
_NO_CLAIM, _NO_CLAIM_IN_PART = 0.0, 2.0
_LONGEST_HEADING, _LONGEST_REFERENCE, _LONGEST_BARE_ANSWER = 8, 16, 4  # in words

_SOURCE = (
    r"(?:contexts?|passages?|doc(?:ument(?:ation)?)?s?|texts?|sources?|articles?|excerpts?"
    r"|information|materials?|snippets?|data|knowledge base|search results)"
)
_SUPPLIED = r"(?:provided|given|retrieved|supplied|available|above|attached|structured|shared)"
_THE_SOURCE = (
    rf"(?:(?:the|these|this|your) )?(?:{_SUPPLIED} ){{0,3}}{_SOURCE}"
    rf"(?: \d+(?:(?:,|,? and) \d+){{0,9}})?(?: (?:you )?{_SUPPLIED})?"
)
_SAYS = (
    r"(?:says?|said|stat(?:es?|ed)|mention(?:s|ed)?|specif(?:y|ies|ied)|indicat(?:es?|ed)"
    r"|explain(?:s|ed)?|not(?:es?|ed)|suggest(?:s|ed)?|describ(?:es?|ed)|confirm(?:s|ed)?)"
)
_CITING = rf"(?:based on|according to|as per|as {_SAYS} in) {_THE_SOURCE}"
# A citation in words. A context does not say that it says something.
_ATTRIBUTION = re.compile(
    rf"\b{_CITING}(?: in {_THE_SOURCE})?[,:] |,? \(?{_CITING}\)?(?=[.!]?$)"
    rf"|^(?:from|in|per) {_THE_SOURCE}, |^{_THE_SOURCE} (?:also )?{_SAYS} that ",
    re.I,
)
_JOINT = re.compile(r"(, (?:but|although|though|however|yet|so),? |; )")
_OPENING = re.compile(r"([^,\d]{1,20})(, )(.+)")
_VERB = re.compile(r"\b(?:is|are|was|were|has|have|had|will|can|cannot|must|costs)\b", re.I)
_QUESTION_WORD = re.compile(r"(?:wh(?:at|o|om|ose|ich|en|ere|y)|how)\b", re.I)
_PRONOUN = "(?:i|it|they|you|he|she|we|there|that)"
_AUXILIARY = "(?:is|are|was|were|do|does|did|can|could|may|will|would|must|should|has|have)"
_INVERTED = re.compile(rf"({_AUXILIARY}) (?:({_PRONOUN}) )?(.+)", re.I)
_COLUMN_NAME = re.compile(r"(?:^|, )[^,:]{1,40}: ")
_YES_OR_NO = re.compile(rf"(yes|no)\b(?:\W+{_PRONOUN} \S+(?: not)?)?\W*", re.I)

Status = Literal["supported", "contradicted", "unsupported", "no_claim"]
NoClaimOdds = Callable[[Sequence[str]], Sequence[float]]  # of each clause, as log-odds


@dataclass(frozen=True)
class NoClaimProbe:
    """On the mean of a clause's hidden states at one layer of one entailment model."""

    model_revision: str
    layer: int
    offset: float
    weights: list[float]

    @staticmethod
    @cache
    def shipped() -> "NoClaimProbe":
        return NoClaimProbe(**json.loads(NO_CLAIM_PROBE.read_text("utf-8")))

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), separators=(",", ":")) + "\n", "utf-8")


class Claim(NamedTuple):
    statement: str  # empty if the sentence claims nothing
    question: str = ""  # where the statement is a bare answer to it, such as "1998" or "Yes"
    probability: float | None = None  # where the probe found no claim, that there is one after all

    @property
    def text(self) -> str:
        return f"{self.question} {self.statement}".strip()

    @property
    def hypothesis(self) -> str:
        """What an entailment model is asked. Of a yes or no, its question as a statement."""
        return self.text if self.affirms is None else _as_statement(self.question)

    @property
    def affirms(self) -> bool | None:
        """None unless it is a bare yes or no."""
        word = _YES_OR_NO.fullmatch(self.statement) if self.question else None
        return word[1].lower() == "yes" if word else None


def claims_of(
    answer: str, spans: Sequence[TextSpan], question: str, no_claim_odds: NoClaimOdds | None
) -> list[Claim]:
    """One for each sentence. Without `no_claim_odds`, only layout tells what claims nothing."""
    sentences = [_without_names(sentence) for sentence in plain_sentences(answer, spans)]
    sentences = [one._replace(text=_without_attribution(one.text)) for one in sentences]
    claims = [Claim(sentence.text) for sentence in sentences]
    if no_claim_odds:
        in_prose = {one.text for one in sentences if one.layout not in ("table_row", "code")}
        in_prose -= {"", *filter(_YES_OR_NO.fullmatch, in_prose)}
        clauses = sorted({clause for text in in_prose for clause in [text, *_clauses(text)[::2]]})
        odds = dict(zip(clauses, no_claim_odds(clauses), strict=True))
        claims = [_claimed(one.text, odds) if one.text in in_prose else one for one in claims]
    first = next((index for index, claim in enumerate(claims) if claim.statement), None)
    if first is not None and sentences[first].layout == "prose":
        claims[first] = _with_question(claims[first].statement, question)
    return claims


def statement_in(claim: str) -> str:
    """Of a claim's `text`, the words that a context which supports it could be expected to hold."""
    question, mark, answer = claim.rpartition("? ")
    if mark and _is_bare(answer):
        return _as_statement(question) if _YES_OR_NO.fullmatch(answer) else answer
    cells, n_columns = _COLUMN_NAME.subn(" ", claim)
    return cells if n_columns > 1 else claim


def status_of(
    claim: str | None, contradiction: float | None, flagged: bool | None
) -> Status | None:
    """As the view `sentences` has it. None without a context, or for a claim without a flag."""
    if claim == "":
        return "no_claim"
    if claim is None or flagged is None:
        return None
    if not flagged:
        return "supported"
    return "contradicted" if (contradiction or 0) > 0.5 else "unsupported"


def _without_names(sentence: PlainSentence) -> PlainSentence:
    """Empty if it only names columns, a section or a source, unlike the heading "Entry is free"."""
    text, layout = sentence
    n_words = len(text.split())
    has_verb = _VERB.search(text) and not (_QUESTION_WORD.match(text) or text.endswith("?"))
    is_name = {
        "table_header": True,
        "heading": not has_verb and n_words <= _LONGEST_HEADING and not re.search(r"\d", text),
        "reference": not has_verb and n_words <= _LONGEST_REFERENCE,
    }
    return PlainSentence("", layout) if is_name.get(layout) or not words_of(text) else sentence


def _without_attribution(text: str) -> str:
    rest = _ATTRIBUTION.sub("", text)
    return text if rest == text else rest[:1].upper() + rest[1:]


def _clauses(text: str) -> list[str]:
    """With what joins them between. Opening words, as in "Sure, it is", count as a clause."""
    pieces = _JOINT.split(text)
    if opening := _OPENING.fullmatch(pieces[0]):
        pieces[:1] = opening.groups()
    return pieces


def _claimed(text: str, odds: Mapping[str, float]) -> Claim:
    """Of "I don't know, but it opened in 1911", the second clause."""
    pieces = _clauses(text)
    while len(pieces) > 1 and odds[pieces[0]] > _NO_CLAIM_IN_PART:
        pieces = pieces[2:]
    while len(pieces) > 1 and odds[pieces[-1]] > _NO_CLAIM_IN_PART:
        pieces = pieces[:-2]
    has_claim = any(odds[clause] < -_NO_CLAIM_IN_PART for clause in pieces[::2] if " " in clause)
    log_odds = -math.inf if has_claim else odds[text]
    if len(pieces) == 1:
        log_odds = max(log_odds, odds[pieces[0]])
    if log_odds > _NO_CLAIM:
        return Claim("", probability=1 / (1 + math.exp(log_odds)))
    return Claim("".join(pieces))


def _with_question(statement: str, question: str) -> Claim:
    asked = re.split(r"(?<=[.!?])\s+", question.strip())[-1]
    is_question = asked.endswith("?") or _QUESTION_WORD.match(asked) or _INVERTED.match(asked)
    return Claim(statement, asked.rstrip("?") + "?" if is_question and _is_bare(statement) else "")


def _as_statement(question: str) -> str:
    """Of "Is there a lift?", "There is a lift." Its verb is dropped where its place is unknown."""
    text = question.rstrip("?")
    if match := _INVERTED.fullmatch(text):
        verb, pronoun, rest = match.groups()
        text = f"{pronoun} {verb.lower()} {rest}" if pronoun else rest
    return f"{text[:1].upper()}{text[1:]}."


def _is_bare(statement: str) -> bool:
    """Whether it is a yes or no, or a name, amount or short phrase that is no sentence."""
    if _YES_OR_NO.fullmatch(statement):
        return True
    words = words_of(statement)
    if not 0 < len(words) <= _LONGEST_BARE_ANSWER or _VERB.search(statement):
        return False
    is_name_or_amount = statement.istitle() or is_number(words[0])
    is_phrase = len(content_stems(words)) <= 2 and not re.fullmatch(_PRONOUN, words[0])
    return is_name_or_amount or is_phrase
