"""The turns of a log: their text, thoughts and tool calls, in any API's spelling.

Chat completions put thoughts and calls beside a message's content, Anthropic puts them inside
it, and the Responses API lists them as items between the messages.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from reslens.tasks.data.source import listing
from reslens.tasks.data.values import UnreadableRowError, scalar_text, with_numbers

Turn = dict[str, Any]  # as transformers' chat templates take it

_ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "ai": "assistant",
    "model": "assistant",
    "tool": "tool",
    "function": "tool",
    "ipython": "tool",
    "observation": "tool",
}
_TEXT_TYPES = (None, "text", "input_text", "output_text")
_THOUGHT_TYPES = ("thinking", "reasoning", "reasoning_text", "redacted_thinking")
_CALL_TYPES = ("tool_use", "function_call", "custom_tool_call")
_RESULT_TYPES = ("tool_result", "function_call_output", "custom_tool_call_output")
# Of tools that the API runs itself, such as web_search_call and web_search_tool_result.
_HOSTED_ENDINGS = ("_call", "_call_output", "_tool_use", "_tool_result", "_list_tools")
_NO_PARAMETERS = {"type": "object", "properties": {}}
_THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking", "reasoning_details")
# Where a thought holds its text. A summary counts only if the thought itself was not logged.
_THOUGHT_TEXT_KEYS = ("thinking", "reasoning", "text", "content", "summary")


@dataclass(frozen=True)
class ToolCall:
    call_id: str | None
    name: str
    arguments: dict[str, Any]

    def for_template(self) -> dict[str, Any]:
        call = {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}
        if self.call_id:
            return {"id": self.call_id, **call}
        return call


@dataclass
class LoggedTurn:
    role: str
    text: str = ""
    thoughts: list[str] = field(default_factory=list)
    tool_calls: list[ToolCall] = field(default_factory=list)
    call_id: str | None = None  # of the call that a tool's turn answers
    tool_name: str | None = None
    used_hosted_tool: bool = False  # whose results no chat template has a place for

    @property
    def thought(self) -> str:
        return "\n\n".join(self.thoughts)

    def as_response(self) -> str:
        """The answer, after its thought if it has one."""
        if not self.thoughts or self.text.lstrip().startswith("<think>"):
            return self.text
        return f"<think>\n{self.thought}\n</think>\n\n{self.text}"

    def for_template(self) -> Turn:
        turn: Turn = {"role": self.role, "content": self.text}
        if self.tool_calls:
            # A model sees its earlier thoughts only while it is still calling tools.
            if self.thoughts:
                turn["reasoning_content"] = self.thought
            turn["tool_calls"] = [call.for_template() for call in self.tool_calls]
        if self.call_id:
            turn["tool_call_id"] = self.call_id
        if self.tool_name:
            turn["name"] = self.tool_name
        return turn


def tool_definitions(entries: Sequence[Any]) -> list[dict[str, Any]]:
    """As chat templates take them. A tool that the API runs itself has none in the request."""
    definitions = []
    for entry in entries:
        if not isinstance(entry, dict) or entry.get("type") not in (None, "function", "custom"):
            continue
        tool = with_numbers(entry.get("function") or entry.get("custom") or entry)
        if isinstance(tool, dict) and isinstance(tool.get("name"), str):
            function = {
                "name": tool["name"],
                "description": tool.get("description") or "",
                "parameters": tool.get("parameters") or tool.get("input_schema") or _NO_PARAMETERS,
            }
            definitions.append({"type": "function", "function": function})
    return definitions


def is_turn(value: Any) -> bool:
    """OpenAI's and Anthropic's shape, or ShareGPT's."""
    return isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys())


def is_text_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    return isinstance(part.get("text"), str) and part.get("type") in _TEXT_TYPES


def is_typed_part(part: Any) -> bool:
    """Whether this is a block of content, or an item of the Responses API, by its type."""
    kind = _type_of(part)
    if kind in _TEXT_TYPES:
        return kind is not None and is_text_part(part)
    if kind == "message":
        return is_turn(part)
    return kind == "refusal" or _is_item(part)


def read_turns(entries: Sequence[Any], column: str) -> list[LoggedTurn]:
    """The turns in a list of messages and items."""
    turns: list[LoggedTurn] = []
    after_item = False
    for number, entry in enumerate(entries, 1):
        where = f"turn {number} of {column!r}"
        is_item = _is_item(entry) and not is_turn(entry)
        if _type_of(entry) in _RESULT_TYPES:
            turns.append(_tool_result(entry, where))
        elif is_item:
            if not turns or turns[-1].role != "assistant":
                turns.append(LoggedTurn("assistant"))
            _add_part(turns[-1], entry, where)
        else:
            for turn in read_message(entry, where):
                if after_item and turn.role == turns[-1].role == "assistant":
                    _extend(turns[-1], turn)
                else:
                    turns.append(turn)
        after_item = is_item
    _name_tools(turns)
    return turns


def read_message(message: Any, where: str) -> list[LoggedTurn]:
    """One turn, or several where the message carries tools' results, as Anthropic's do."""
    if not is_turn(message):
        raise UnreadableRowError("not a turn", f"{where} is no object with a role and a content")
    speaker = str(message.get("role", message.get("from")))
    content = message.get("content", message.get("value"))
    if speaker == "function_call":  # ShareGPT's
        call = _tool_call(_json_object(content, where), where)
        return [LoggedTurn("assistant", tool_calls=[call])]
    role = _ROLES.get(speaker.strip().casefold())
    if role is None:
        detail = f"{where} has the role {listing([speaker])}; use system, user, assistant or tool"
        raise UnreadableRowError("unknown role", detail)
    if role == "tool":
        return [_tool_result(message, where)]

    turn = LoggedTurn(role, tool_calls=_calls_beside(message, where))
    results = []
    if content is None:
        content = message.get("refusal")
    for part in _parts(content):
        if _type_of(part) in _RESULT_TYPES:
            results.append(_tool_result(part, where))
        else:
            _add_part(turn, part, where)
    if not turn.thoughts:
        turn.thoughts = _first_thought(message, _THOUGHT_KEYS)
    if content is None and not (turn.tool_calls or turn.thoughts):
        raise UnreadableRowError("a turn is empty", f"{where} has no content")
    if results and not turn.text:
        return results
    return [*results, turn]


def read_answer(parts: Any, where: str) -> LoggedTurn:
    """The assistant's one turn, from a text, its blocks of content or a response's output."""
    answer = LoggedTurn("assistant")
    for part in _parts(parts):
        if not is_turn(part):
            _add_part(answer, part, where)
            continue
        turns = read_message(part, where)
        if len(turns) != 1:
            raise UnreadableRowError("not one answer", f"{where} holds several turns")
        if part.get("phase") == "commentary":  # said on the way to the answer
            turns[0].text = ""
        _extend(answer, turns[0])
    return answer


def _type_of(part: Any) -> str | None:
    kind = part.get("type") if isinstance(part, dict) else None
    return None if kind is None else str(kind)


def _is_item(entry: Any) -> bool:
    return _type_of(entry) in (*_THOUGHT_TYPES, *_CALL_TYPES, *_RESULT_TYPES) or _is_hosted(entry)


def _is_hosted(part: Any) -> bool:
    kind = _type_of(part)
    if kind is None or kind in (*_CALL_TYPES, *_RESULT_TYPES):
        return False
    return kind.endswith(_HOSTED_ENDINGS) and bool(part.keys() & {"id", "call_id", "tool_use_id"})


def _is_scalar(part: Any) -> bool:
    return part is not None and not isinstance(part, dict | list | tuple)


def _parts(content: Any) -> Sequence[Any]:
    if content is None:
        return []
    return content if isinstance(content, list | tuple) else [content]


def _add_part(turn: LoggedTurn, part: Any, where: str) -> None:
    kind = _type_of(part)
    if _is_scalar(part):
        turn.text += scalar_text(part)
    elif is_text_part(part):
        turn.text += part["text"]
    elif kind == "refusal" and isinstance(part.get("refusal"), str):
        turn.text += part["refusal"]
    elif kind in _THOUGHT_TYPES:
        turn.thoughts += _thoughts_in(part)
    elif kind in _CALL_TYPES:
        turn.tool_calls.append(_tool_call(part, where))
    elif _is_hosted(part):
        turn.used_hosted_tool = True
        turn.text = ""  # what came before, such as "Let me search.", is not the answer
    else:
        what = f"a part of the type {listing([kind])}" if kind else "a part without text"
        raise UnreadableRowError("not text", f"{where} holds {what}, and only text can be read")


def _extend(turn: LoggedTurn, more: LoggedTurn) -> None:
    turn.text += more.text
    turn.thoughts += more.thoughts
    turn.tool_calls += more.tool_calls
    turn.used_hosted_tool |= more.used_hosted_tool


def _thoughts_in(value: Any) -> list[str]:
    """An encrypted or redacted thought has none."""
    if isinstance(value, str):
        return [value] if value else []
    if isinstance(value, dict):
        return _first_thought(value, _THOUGHT_TEXT_KEYS)
    thoughts = []
    if isinstance(value, list | tuple):
        for part in value:
            thoughts += _thoughts_in(part)
    return thoughts


def _first_thought(holder: dict[str, Any], keys: Sequence[str]) -> list[str]:
    """Servers repeat a thought under several of its names."""
    for key in keys:
        if thoughts := _thoughts_in(holder.get(key)):
            return thoughts
    return []


def _calls_beside(message: dict[str, Any], where: str) -> list[ToolCall]:
    calls = message.get("tool_calls") or message.get("function_call") or None
    return [_tool_call(call, where) for call in _parts(calls)]


def _tool_call(call: Any, where: str) -> ToolCall:
    function = None
    if isinstance(call, dict):
        function = call.get("function") or call.get("custom") or call
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UnreadableRowError("a tool call is malformed", f"{where} names no function")
    arguments = function.get("arguments")
    if arguments is None:
        arguments = function.get("input")
        if isinstance(arguments, str):  # a custom tool takes free text
            arguments = {"input": arguments}
    call_id = _optional_text(call.get("call_id") or call.get("id"))
    return ToolCall(call_id, function["name"], _json_object(arguments or {}, where))


def _json_object(value: Any, where: str) -> dict[str, Any]:
    try:
        parsed = json.loads(value, strict=False) if isinstance(value, str) else with_numbers(value)
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        detail = f"the arguments in {where} are no JSON object"
        raise UnreadableRowError("a tool call is malformed", detail)
    return parsed


def _tool_result(result: dict[str, Any], where: str) -> LoggedTurn:
    call_id = result.get("tool_call_id") or result.get("tool_use_id") or result.get("call_id")
    name = result.get("name") or result.get("tool_name")
    turn = LoggedTurn("tool", call_id=_optional_text(call_id), tool_name=_optional_text(name))
    content = result.get("content", result.get("output", result.get("value")))
    if _is_data(content):
        turn.text = json.dumps(with_numbers(content), ensure_ascii=False)
    else:
        for part in _parts(content):
            _add_part(turn, part, where)
    return turn


def _is_data(content: Any) -> bool:
    """Whether a tool gave an object or a list of its own, and not texts or blocks of content."""
    if isinstance(content, dict):
        return not is_text_part(content)
    if not isinstance(content, list | tuple):
        return False
    return not all(
        isinstance(part, str) or is_text_part(part) or _type_of(part) for part in content
    )


def _optional_text(value: Any) -> str | None:
    return None if value is None else str(value)


def _name_tools(turns: Sequence[LoggedTurn]) -> None:
    """The APIs tie a result to its call by id, and some chat templates print the tool's name."""
    names: dict[str | None, str] = {}
    for turn in turns:
        for call in turn.tool_calls:
            names[call.call_id] = call.name
        if turn.call_id and not turn.tool_name:
            turn.tool_name = names.get(turn.call_id)
