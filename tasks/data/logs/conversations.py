"""Logged conversations and given answers: a text, turns, or a whole request or API response."""

import re
from dataclasses import dataclass
from typing import Any

from reslens.tasks.data.logs.logged_turns import (
    LoggedTurn,
    Turn,
    is_text_part,
    is_turn,
    is_typed_part,
    read_answer,
    read_message,
    read_turns,
    tool_definitions,
)
from reslens.tasks.data.source import listing
from reslens.tasks.data.values import CellError, UnreadableRowError, logged_value, spelled

_API_OBJECTS = ("chat.completion", "chat.completion.chunk", "text_completion", "response")
# What holds the answer, from the outside in: a batch's line, an HTTP response, a completion, one
# of its choices, and a response of the Responses API.
_WRAPPERS = ("response", "result", "body", "choices", "message", "output")
_FAILED = ("failed", "errored", "canceled", "cancelled", "expired")
# An API's object that Python printed, or whose JSON is cut short, as in a full cell of Excel.
_BROKEN_OBJECT = re.compile(
    r"(ChatCompletion(Message)?|Completion|Response|Message)\((id|content)=(['\"]|None)"
    r"""|\{\s*["']id["']:\s*["'](chatcmpl-|cmpl-|resp_|msg_|batch_req_)"""
)

# A request's key for its turns, and for the system prompt that it keeps apart from them.
SYSTEM_KEYS = {"messages": "system", "input": "instructions"}
_BATCH_KEYS = ("body", "params")  # under which OpenAI's and Anthropic's batches hold a request
_EXAMPLE = '[{"role": "user", "content": "…"}]'


def read_response(value: Any, column: str, has_lists: bool) -> LoggedTurn:
    where = repr(column)
    if isinstance(value, str):
        value = _unspelled(value, column, has_lists)
    if _is_ollama_response(value):
        value = {**value, "role": "assistant", "content": value["response"]}
    content = _unwrapped(value, where)
    if isinstance(content, dict) and not is_turn(content) and not is_text_part(content):
        if "content" in content:
            content = {"role": "assistant", **content}
        elif "type" not in content:
            detail = f"{where} holds an object with {listing(map(str, content), 8)}"
            raise UnreadableRowError("no answer found", f"{detail}; name its text by a path")
    answer = read_answer(content, where)
    check_answer(answer, where)
    return answer


def check_answer(answer: LoggedTurn, where: str) -> None:
    if answer.tool_calls:
        names = listing(call.name for call in answer.tool_calls)
        raise UnreadableRowError("the answer is a tool call", f"{where} calls {names}")


def is_api_response(value: Any) -> bool:
    """Whether this bears the marks of an API, which a model's own JSON does not."""
    match value:
        case {"object": kind} if kind in _API_OBJECTS:
            return "id" in value or "choices" in value or "output" in value
        case {"type": "message", "role": "assistant", "content": _}:
            return True
        case {"choices": [{"finish_reason": _}, *_]} | {"choices": [{"message": {"role": _}}, *_]}:
            return True
        case {"output": [*_, {"type": "message", "content": list()}]}:
            return True
        case {"custom_id": _, "response": _} | {"custom_id": _, "result": {"type": _}}:
            return True
        case {"status_code": _, "body": dict()} if "request_id" in value:
            return True
        case {"body": inner} | {"response": inner} | {"message": inner} if is_api_response(inner):
            return True
        case {"type": "errored" | "error", "error": {"type": _}}:
            return True
        case {"error": {"message": _, "type": _, "param": _}}:
            return True
        case {"model": _, "usage": dict()} | {"candidates": _, "usageMetadata": _}:
            return True
    return _is_ollama_response(value)


def _is_ollama_response(value: Any) -> bool:
    return isinstance(value, dict) and {"model", "response", "done"} <= value.keys()


def _is_logged_turn(value: Any) -> bool:
    """Whether this is the assistant's turn, or its content, in a form that a log has."""
    match value:
        case {"role": "assistant"}:
            return bool(value.keys() & {"content", "tool_calls", "function_call", "refusal"})
        case {"from": "gpt", "value": _} | {"content": _, "reasoning_content": _}:
            return True
        case {"finish_reason": _, "text": _, "index": _}:
            return True
        case [*_, last] if all(is_typed_part(part) for part in value):
            return is_text_part(last) or bool(last.keys() & {"id", "call_id", "role", "signature"})
        case [_, *_, last] if all(is_turn(turn) for turn in value):
            return _is_logged_turn(last)
        case {"choices": [inner, *_]} | {"message": inner} | [inner]:
            return _is_logged_turn(inner)
    return False


def _unspelled(text: str, column: str, has_lists: bool) -> Any:
    """The logged object that a text spells. Any other JSON is what the model said.

    A format with objects of its own would hold a turn as one, so there it takes an API's marks.
    """
    try:
        value = spelled(text, column, "")
    except CellError:
        if _BROKEN_OBJECT.match(text.lstrip()):
            detail = f"{column!r} holds an API's object that is cut short, or printed by Python"
            raise UnreadableRowError("not valid JSON", detail) from None
        return text
    if is_api_response(value) or (not has_lists and _is_logged_turn(value)):
        return value
    return text


def _unwrapped(value: Any, where: str) -> Any:
    """The turn, content or text inside all that an API wraps around it."""
    while True:
        if isinstance(value, list | tuple):
            if len(value) == 1:
                value = value[0]
                continue
            if all(is_text_part(part) or is_typed_part(part) for part in value):
                return value
            detail = f"{where} holds a list of {len(value)} where one response is needed"
            raise UnreadableRowError("not one answer", f"{detail}; name one by a path")
        if not isinstance(value, dict) or is_turn(value) or is_typed_part(value):
            return value
        if is_text_part(value) and not value.keys() & {"choices", "message"}:
            return value
        _check_success(value, where)
        wrapper = next((key for key in _WRAPPERS if value.get(key) is not None), None)
        if wrapper is None:
            return value
        value = value[wrapper]


def _check_success(value: dict[str, Any], where: str) -> None:
    error = value.get("error")
    while isinstance(error, dict):
        error = error.get("message") or error.get("error") or error.get("code") or "an error"
    status = value.get("status") or value.get("type")
    if error:
        raise UnreadableRowError("the request failed", f"{where} says {listing([str(error)])}")
    if status in _FAILED:
        raise UnreadableRowError("the request failed", f"{where} says {status!r}")


@dataclass(frozen=True)
class Conversation:
    turns: list[LoggedTurn]  # before the answer
    answer: LoggedTurn | None  # if the assistant speaks last
    tools: list[dict[str, Any]]  # the definitions of those that the assistant may call

    @property
    def question(self) -> str:
        """The user's last turn."""
        return next(turn.text for turn in reversed(self.turns) if turn.role == "user")

    def for_template(self) -> list[Turn]:
        """The user's last turn carries the tools, since no option replaces that turn."""
        turns = [turn.for_template() for turn in self.turns]
        if self.tools:
            next(turn for turn in reversed(turns) if turn["role"] == "user")["tools"] = self.tools
        return turns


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
    return Conversation(turns, answer, _tools(request, column))


def _tools(request: dict[str, Any], column: str) -> list[dict[str, Any]]:
    entries = request.get("tools") or request.get("functions")
    if isinstance(entries, str):
        try:
            entries = spelled(entries, column, "")
        except CellError:  # such as a list of names, which defines nothing
            return []
    return tool_definitions(entries if isinstance(entries, list | tuple) else [entries])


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
