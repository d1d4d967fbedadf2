"""Conversations and given answers. Neither is tidied, since that would change their tokens."""

import json
from contextlib import suppress
from typing import Any

from reslens.tasks.data.table import listing
from reslens.tasks.data.values import CellError, JsonText, scalar_text, spelled

Turn = dict[str, str]  # role and content

_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "ai": "assistant", "model": "assistant"}
_EXAMPLE = '[{"role": "user", "content": "…"}]'


def is_turn(value: Any) -> bool:
    """OpenAI's shape, or ShareGPT's."""
    return isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys())


def read_conversation(value: Any, column: str) -> tuple[list[Turn], str | None]:
    """The turns before the answer, and the answer if the assistant speaks last."""
    if isinstance(value, str):
        value = spelled(value, column, _EXAMPLE)
    if not isinstance(value, list | tuple):
        raise CellError(f"{column!r} holds no list of turns such as {_EXAMPLE}")
    turns = [_turn(one, f"turn {n} of {column!r}") for n, one in enumerate(value, 1)]
    answer = turns.pop()["content"] if turns and turns[-1]["role"] == "assistant" else None
    if answer is not None and isinstance(
        thought := _parsed(value[-1]).get("reasoning_content"), str
    ):
        answer = f"<think>\n{thought}\n</think>\n\n{answer}" if thought else answer
    if not any(turn["role"] == "user" for turn in turns):
        raise CellError(f"{column!r} holds no turn of the user")
    return turns, answer


def read_response(value: Any, column: str, has_lists: bool) -> str:
    """A text, the assistant's turn, or a completion as OpenAI's API returns it."""
    if isinstance(value, str) and not has_lists:
        with suppress(CellError):
            value = found if _is_logged(found := spelled(value, column, "")) else value
    for key in ("choices", "message"):
        if isinstance(value, dict) and key in value:
            value = value[key]
        if isinstance(value, list) and len(value) == 1 and not _is_text_part(value[0]):
            value = _parsed(value[0])
    if isinstance(value, list) and not all(map(_is_text_part, value)):
        raise CellError(f"{column!r} holds a list where one response is needed")
    where = repr(column)
    return _turn(value, where)["content"] if is_turn(value) else _content(value, where)


def _is_logged(value: Any) -> bool:
    """Whether a cell spells a turn or a completion. Any other JSON is what the model said."""
    match value:
        case {"role": "assistant", "content": _} | {"from": "gpt", "value": _}:
            return True
        case {"choices": [{"finish_reason": _, "text": _}, *_]}:
            return True
        case {"choices": [inner, *_]} | {"message": inner} | [inner]:
            return _is_logged(inner)
    return False


def _parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, JsonText) else value


def _turn(value: Any, where: str) -> Turn:
    value = _parsed(value)
    if not is_turn(value):
        raise CellError(f"{where} is no object with a role and a content")
    speaker = str(value.get("role", value.get("from")))
    if not (role := _ROLES.get(speaker.strip().casefold())):
        raise CellError(f"{where} has the role {listing([speaker])}; use system, user or assistant")
    if any(_parsed(value.get(key)) for key in ("tool_calls", "function_call")):
        raise CellError(f"{where} calls a tool, and only text can be read")
    content = _parsed(value.get("content", value.get("value")))
    if content is None and (content := value.get("refusal")) is None:
        raise CellError(f"{where} has no content")
    return {"role": role, "content": _content(content, where)}


def _is_text_part(part: Any) -> bool:
    part = _parsed(part)
    if not isinstance(part, dict) or not isinstance(part.get("text"), str):
        return False
    return part.get("type") in (None, "text", "input_text", "output_text")


def _content(value: Any, where: str) -> str:
    if not isinstance(value, list | dict):
        return scalar_text(value)
    texts = []
    for part in map(_parsed, value if isinstance(value, list) else [value]):
        if not isinstance(part, str) and not _is_text_part(part):
            kind = isinstance(part, dict) and part.get("type")
            what = f"a part of the type {listing([str(kind)])}" if kind else "a part without text"
            raise CellError(f"{where} holds {what}, and only text can be read")
        texts.append(part if isinstance(part, str) else part["text"])
    return "".join(texts)
