"""A given answer: a text, the assistant's turn, or all that an API returned."""

import re
from typing import Any

from reslens.tasks.data.log_values import UnreadableRowError
from reslens.tasks.data.table import listing
from reslens.tasks.data.turns import LoggedTurn, is_text_part, is_turn, is_typed_part, read_answer
from reslens.tasks.data.values import CellError, spelled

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
