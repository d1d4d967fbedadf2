"""Where a chat template starts an answer, how it marks a thought, and how it ends a turn.

The tokenizer's `response_template` comes first, then what the probes show, then known marks.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import regex

from reslens.core.errors import InputError, first_line
from reslens.tasks.prompts.chat.chat_template import ANSWER, TAG, Probes, last_mark
from reslens.tasks.prompts.chat.thought_marks import keeps_spaces_around_thought, thought_marks
from reslens.tasks.prompts.reply_form import (
    KNOWN_ANSWER_OPENINGS,
    KNOWN_THOUGHTS,
    ReplyForm,
    ThoughtMarks,
)

_THOUGHT_FIELDS = ("thinking", "reasoning_content", "reasoning")


class DeclaredMarks(NamedTuple):
    thoughts: Sequence[ThoughtMarks] = ()
    answer_openings: Sequence[str] = ()
    turn_ends: Sequence[str] = ()


def declared_marks(tokenizer: Any, texts: Sequence[str]) -> DeclaredMarks | None:
    """A mark that is declared as a pattern is looked up in `texts`."""
    if not getattr(tokenizer, "response_template", None):
        return None
    try:
        tokenizer.get_response_parser(prefix="")
    except (ValueError, TypeError) as error:
        raise InputError(f"its response_template is malformed: {first_line(error)}") from error
    fields = tokenizer.response_template["fields"]
    thoughts = []
    for name in _THOUGHT_FIELDS:
        field = fields.get(name, {})
        for opening in _marks(field, "open", texts):
            thoughts += [ThoughtMarks(opening, end) for end in _marks(field, "close", texts)]
    content = fields.get("content", {})
    turn_ends = [mark.strip() for mark in _marks(content, "close", texts)]
    return DeclaredMarks(thoughts, _marks(content, "open", texts), turn_ends)


def parse_reply(tokenizer: Any, prompt: str, reply: str) -> str:
    """The reply's answer, as the tokenizer itself reads it."""
    try:
        return str(tokenizer.parse_response(reply, prefix=prompt).get("content") or "")
    except (ValueError, TypeError) as error:
        raise InputError(f"its response_template fails: {first_line(error)}") from error


def _marks(field: Mapping[str, Any], side: str, texts: Sequence[str]) -> list[str]:
    literals = field.get(side, [])
    marks = [literals] if isinstance(literals, str) else list(literals)
    if pattern := field.get(f"{side}_pattern"):
        # Most patterns spell their marks, between white space that may be there or not.
        spelled = regex.sub(r"\\[sn][*+?]", "", pattern).replace("\\n", "\n").replace("\\", "")
        for text in (*texts, spelled):
            marks += [match[0] for match in regex.finditer(pattern, text, regex.DOTALL)]
    return [mark for mark in dict.fromkeys(marks) if mark.strip()]


@dataclass(frozen=True)
class ChatForm:
    lead: str  # between the generation prompt and an answer without a thought
    gap: str  # the space that is part of the answer's first token, if any
    thought: ThoughtMarks | None
    empty_thought_closing: str  # the lead, where the generation prompt opens a thought
    keeps_spaces: bool  # whether those around a thought stay
    reply: ReplyForm
    # A template without a turn for the assistant has one place for a reply, and one for a log's.
    moves_given_answers: bool

    def before_answer(self, prompt: str) -> str:
        """A generation prompt, continued to where an answer starts."""
        if self.thought and self.thought.is_open_in(prompt):
            return (prompt + self.empty_thought_closing).removesuffix(self.gap)
        return (prompt + self.lead).removesuffix(self.gap)

    def with_thought(self, prompt: str, thought: str) -> str:
        """A generation prompt, continued with a thought to where the answer starts."""
        marks = self.thought
        assert marks is not None
        prompt = marks.reopened(prompt)  # a template may have no switch that we know
        if not marks.is_open_in(prompt):
            prompt += marks.opening
        elif prompt.endswith(marks.start):
            prompt += marks.opening.partition(marks.start)[2]
        thought = thought.strip("\n") if self.keeps_spaces else thought.strip()
        return (prompt + thought + marks.closing).removesuffix(self.gap)


def learn_form(probes: Probes) -> ChatForm:
    """Raises InputError for a template that cannot be read rightly."""
    tokenizer = probes.template.tokenizer
    vocabulary = [mark for mark in tokenizer.get_added_vocab() if mark.strip()]
    declared = declared_marks(tokenizer, [*vocabulary, probes.template.source])
    thought = _as_declared(thought_marks(probes, vocabulary), declared)

    probed_lead = _probed_lead(probes, thought)
    if probed_lead is None and not declared and probes.has_assistant_turn():
        raise InputError(
            "cannot tell where an answer starts: after a question the chat template prompts with "
            f"{probes.plain_prompt!r}, but writes an answer after {probes.last_head!r}. A "
            "response_template in tokenizer_config.json would say"
        )
    lead = _with_declared_opening(probes, probed_lead or "", declared)
    empty_thought_closing = ""
    if thought:
        if thought.end not in lead and not thought.closing.rstrip().endswith(lead.strip()):
            thought = thought._replace(closing=thought.closing + lead)
        empty_thought_closing = _empty_thought_closing(probes, thought)
    form = ChatForm(
        lead=lead,
        gap=_gap(tokenizer, probes.plain_prompt, lead),
        thought=thought,
        empty_thought_closing=empty_thought_closing,
        keeps_spaces=keeps_spaces_around_thought(probes),
        reply=_reply_form(probes, thought, lead, declared or DeclaredMarks(), vocabulary),
        moves_given_answers=probed_lead is None and not declared,
    )
    if declared and "content" in tokenizer.response_template["fields"]:
        prompt = form.before_answer(probes.template.prompt(probes.question))
        if not parse_reply(tokenizer, prompt, ANSWER).endswith(ANSWER):
            raise InputError(
                "cannot tell where an answer starts: its response_template finds none after "
                f"the chat template's {form.before_answer(probes.plain_prompt)!r}"
            )
    return form


def _as_declared(
    probed: ThoughtMarks | None, declared: DeclaredMarks | None
) -> ThoughtMarks | None:
    """Probed or known marks that hold the declared ones count, as they have the white space too."""
    if not declared or not declared.thoughts:
        return probed
    for spaced in [probed] if probed else KNOWN_THOUGHTS:
        for marks in declared.thoughts:
            if marks.start in spaced.opening and marks.end in spaced.closing:
                return spaced
    return declared.thoughts[0]


def _with_declared_opening(probes: Probes, lead: str, declared: DeclaredMarks | None) -> str:
    if declared and declared.answer_openings:
        head = (probes.plain_prompt + lead).rstrip()
        if not any(head.endswith(mark.strip()) for mark in declared.answer_openings):
            lead += declared.answer_openings[0]
    return lead


def _probed_lead(probes: Probes, thought: ThoughtMarks | None) -> str | None:
    """None where the generation prompt does not lead to where the template writes an answer."""
    prompt, head = probes.plain_prompt, probes.last_head
    if thought and thought.is_open_in(prompt):
        return ""  # the thought's closing leads to the answer
    if head.startswith(prompt):
        lead = head.removeprefix(prompt)
        # An empty thought that earlier answers lack is none that the model must write.
        if thought and thought.end in lead and probes.earlier_head.startswith(prompt):
            return probes.earlier_head.removeprefix(prompt)
        return lead
    if thought and prompt.rstrip().endswith(thought.end):  # only the prompt has an empty thought
        if head.startswith(probes.thinking_prompt) and thought.end not in head:
            return head.removeprefix(probes.thinking_prompt)
        return ""
    if last_mark(prompt).strip() == last_mark(head).strip():
        return ""
    return None


def _empty_thought_closing(probes: Probes, thought: ThoughtMarks) -> str:
    closing = probes.last_head.removeprefix(probes.plain_prompt)
    if probes.last_head.startswith(probes.plain_prompt) and thought.end in closing:
        return closing
    return thought.closing


def _gap(tokenizer: Any, prompt: str, lead: str) -> str:
    if lead.endswith(" "):
        return " "
    if lead or not prompt.endswith(" "):
        return ""
    alone, continued = tokenizer([prompt, prompt + "the"], add_special_tokens=False)["input_ids"]
    return "" if continued[: len(alone)] == alone else " "


def _reply_form(
    probes: Probes,
    thought: ThoughtMarks | None,
    lead: str,
    declared: DeclaredMarks,
    vocabulary: Collection[str],
) -> ReplyForm:
    thoughts = [*declared.thoughts, *KNOWN_THOUGHTS]
    if thought:
        thoughts.insert(0, thought)
    openings = [mark.strip() for mark in declared.answer_openings]
    if TAG.search(lead):  # a lead of plain words could also be an answer's start
        openings.append(lead.strip())
    if probes.last_tail.strip():
        tails = (probes.last_tail, probes.earlier_tail)
        turn_ends = [_first_mark(tail, vocabulary) for tail in tails if tail.strip()]
    elif TAG.match(probes.earlier_tail):  # the template leaves only the last turn open
        turn_ends = [_first_mark(probes.earlier_tail, vocabulary)]
    else:  # only the next turn's label ends it
        turn_ends = [probes.earlier_tail.rstrip()]
    turn_ends += declared.turn_ends
    return ReplyForm(
        thoughts=tuple(thoughts),
        answer_openings=(*openings, *KNOWN_ANSWER_OPENINGS),
        turn_ends=tuple(mark for mark in dict.fromkeys(turn_ends) if mark),
    )


def _first_mark(tail: str, vocabulary: Collection[str]) -> str:
    tail = tail.lstrip()
    if tokens := [mark for mark in vocabulary if tail.startswith(mark)]:
        return max(tokens, key=len)
    tag = TAG.match(tail)
    return tag[0] if tag else tail.split()[0]
