"""A logged conversation: a list of turns, or the request that holds one."""

from dataclasses import dataclass
from typing import Any

from reslens.tasks.data.log_values import UnreadableRowError, logged_value
from reslens.tasks.data.responses import check_answer
from reslens.tasks.data.turns import (
    LoggedTurn,
    Turn,
    is_turn,
    is_typed_part,
    read_message,
    read_turns,
)
from reslens.tasks.data.values import CellError, spelled

# A request's key for its turns, and for the system prompt that it keeps apart from them.
SYSTEM_KEYS = {"messages": "system", "input": "instructions"}
_BATCH_KEYS = ("body", "params")  # under which OpenAI's and Anthropic's batches hold a request
_EXAMPLE = '[{"role": "user", "content": "…"}]'


@dataclass(frozen=True)
class Conversation:
    turns: list[LoggedTurn]  # before the answer
    answer: LoggedTurn | None  # if the assistant speaks last
    defines_tools: bool

    @property
    def question(self) -> str:
        """The user's last turn."""
        return next(turn.text for turn in reversed(self.turns) if turn.role == "user")

    def for_template(self) -> list[Turn]:
        return [turn.for_template() for turn in self.turns]


def read_conversation(value: Any, column: str) -> tuple[list[Turn], str | None]:
    """The turns before the answer, and the answer if the assistant speaks last."""
    conversation = conversation_of(logged_value(value), column)
    response = conversation.answer.as_response() if conversation.answer else None
    return conversation.for_template(), response


def conversation_of(value: Any, column: str) -> Conversation:
    request = _request(value, column)
    turns_key = "messages" if request.get("messages") is not None else "input"
    turns = read_turns(_entries(request, turns_key, column), column)
    turns = _system_turns(request.get(SYSTEM_KEYS[turns_key]), column) + turns
    answer = None
    if turns and turns[-1].role == "assistant":
        answer = turns.pop()
        check_answer(answer, f"the last turn of {column!r}")
    if not any(turn.role == "user" for turn in turns):
        raise UnreadableRowError("no turn of the user", f"{column!r} holds none")
    if request.get("previous_response_id"):
        detail = f"{column!r} continues a response that only the API has stored"
        raise UnreadableRowError("earlier turns are missing", detail)
    return Conversation(turns, answer, bool(request.get("tools") or request.get("functions")))


def is_request(value: Any) -> bool:
    """Whether this is what a client sends to a chat API."""
    if not isinstance(value, dict):
        return False
    messages = value.get("messages")
    if isinstance(messages, list) and messages and is_turn(messages[0]):
        return True
    return "model" in value and "input" in value


def _request(value: Any, column: str) -> dict[str, Any]:
    if isinstance(value, str):
        value = _spelled_turns(value, column)
    if not isinstance(value, dict):
        return {"messages": value}
    for key in _BATCH_KEYS:
        if isinstance(value.get(key), dict):
            return dict(value[key])
    return value


def _entries(request: dict[str, Any], turns_key: str, column: str) -> list[Any]:
    entries = request.get(turns_key)
    if isinstance(entries, str) and turns_key == "input":
        entries = _text_or_list(entries, column)
        if isinstance(entries, str):  # the Responses API takes it as the user's turn
            entries = [{"role": "user", "content": entries}]
    if isinstance(entries, str):
        entries = _spelled_turns(entries, column)
    if not isinstance(entries, list | tuple):
        detail = f"{column!r} holds no list of turns such as {_EXAMPLE}"
        raise UnreadableRowError("not a conversation", detail)
    return list(entries)


def _text_or_list(text: str, column: str) -> str | list[Any]:
    """Where an API takes a text or a list, a table's cell may spell the list."""
    try:
        entries = spelled(text, column, _EXAMPLE)
    except CellError:
        return text
    if isinstance(entries, list) and any(is_turn(part) or is_typed_part(part) for part in entries):
        return entries
    return text


def _spelled_turns(text: str, column: str) -> Any:
    try:
        return spelled(text, column, _EXAMPLE)
    except CellError as error:
        raise UnreadableRowError("not a conversation", str(error)) from None


def _system_turns(system: Any, column: str) -> list[LoggedTurn]:
    if not system:
        return []
    if isinstance(system, str):
        system = _text_or_list(system, column)
    if isinstance(system, list) and is_turn(system[0]):
        return read_turns(system, column)
    return read_message({"role": "system", "content": system}, f"the system prompt of {column!r}")
