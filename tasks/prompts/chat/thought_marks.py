"""How a chat template marks a thought, learnt from what it writes."""

import re
from collections.abc import Collection

from reslens.tasks.prompts.chat.chat_template import ANSWER, THOUGHT, Probes, last_mark
from reslens.tasks.prompts.reply_form import KNOWN_THOUGHTS, ThoughtMarks
from reslens.tasks.prompts.turns import Turn, assistant_turn

THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")


def thought_marks(probes: Probes, vocabulary: Collection[str]) -> ThoughtMarks | None:
    """None for a template that knows no thoughts. `vocabulary` is the tokenizer's added tokens."""
    return (
        _around_a_thought(probes)
        or _from_the_switch(probes)
        or _known(probes, vocabulary)
        or _paired_tags(probes, vocabulary)
    )


def keeps_spaces_around_thought(probes: Probes) -> bool:
    padded = f" {THOUGHT} "
    return any(padded in probes.answered(turn) for turn in _turns_that_think(padded))


def _turns_that_think(thought: str) -> list[Turn]:
    """An answer with its thought, in each form that templates take."""
    turns: list[Turn] = [{**assistant_turn(ANSWER), key: thought} for key in THOUGHT_KEYS]
    parts = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": ANSWER}]
    return [*turns, {"role": "assistant", "content": parts}]


def _around_a_thought(probes: Probes) -> ThoughtMarks | None:
    """From a template that writes the last turn's thought."""
    for turn in _turns_that_think(THOUGHT):
        before, _, rest = probes.answered(turn).partition(THOUGHT)
        closing, answer, _ = rest.partition(ANSWER)
        prints_the_list = re.search("['\"]type['\"]", before + closing)
        if not answer or not closing.strip() or prints_the_list:
            continue
        opening = before.removeprefix(probes.thinking_prompt)
        if not before.startswith(probes.thinking_prompt) or not opening.strip():
            opening = _opening_in_prompt(before, closing)
        return ThoughtMarks(opening, closing)
    return None


def _opening_in_prompt(prompt: str, closing: str) -> str:
    """The prompt's last mark, or as many as tell a thought's start from an answer's."""
    opening = last_mark(prompt)
    while closing.rstrip().endswith(opening.strip()) and prompt.removesuffix(opening).strip():
        opening = last_mark(prompt.removesuffix(opening)) + opening
    return opening


def _from_the_switch(probes: Probes) -> ThoughtMarks | None:
    """From a generation prompt that closes the thought where thinking is off."""
    on, off = probes.thinking_prompt, probes.plain_prompt
    if not off.startswith(on.rstrip()):
        opening, closing = last_mark(on), last_mark(off)
        takes_its_place = on.removesuffix(opening) == off.removesuffix(closing)
        return ThoughtMarks(opening, closing) if takes_its_place else None
    added = off.removeprefix(on if off.startswith(on) else on.rstrip())
    if not added.strip():
        return None
    empty_thought = _split_empty_thought(added)
    if empty_thought or probes.earlier_head.rstrip() == on.rstrip():
        return empty_thought
    return ThoughtMarks(last_mark(on), added)


def _known(probes: Probes, vocabulary: Collection[str]) -> ThoughtMarks | None:
    for marks in KNOWN_THOUGHTS:
        if marks.start in probes.template.source or marks.end in probes.template.source:
            return marks
    return next((marks for marks in KNOWN_THOUGHTS if marks.end in vocabulary), None)


def _paired_tags(probes: Probes, vocabulary: Collection[str]) -> ThoughtMarks | None:
    """From a tag that only the generation prompt has, such as <reason>, and its </reason>."""
    header = probes.earlier_head.rstrip()
    if not probes.thinking_prompt.startswith(header):
        return None
    added = probes.thinking_prompt[len(header) :].lstrip()
    empty_thought = _split_empty_thought(added)
    if empty_thought:
        return empty_thought if empty_thought.end == _end_tag(empty_thought.start) else None
    end = _end_tag(added.strip())
    if end and (end in probes.template.source or end in vocabulary):
        line_break = added[len(added.rstrip()) :]
        return ThoughtMarks(added, line_break + end)
    return None


def _split_empty_thought(text: str) -> ThoughtMarks | None:
    closing = last_mark(text)
    opening = text.removesuffix(closing)
    if not opening.strip():
        return None
    if opening.endswith("\n\n"):  # the thought has a line of its own
        return ThoughtMarks(opening[:-1], "\n" + closing)
    return ThoughtMarks(opening, closing)


def _end_tag(tag: str) -> str:
    match = re.fullmatch(r"(<\|?|\[)(\w.*)", tag)
    return f"{match[1]}/{match[2]}" if match else ""
