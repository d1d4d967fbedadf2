"""The marks that a tokenizer declares in its `response_template`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import regex

from reslens.core.errors import InputError, first_line
from reslens.tasks.prompts.reply_form import ThoughtMarks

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
