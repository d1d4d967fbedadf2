"""Developer and tool turns in the form that one chat template takes, and the turns it drops."""

import json
from functools import cached_property
from typing import Any

from reslens.tasks.prompts.chat.chat_template import (
    ANSWER,
    QUESTION,
    THOUGHT,
    ChatError,
    ChatTemplate,
)
from reslens.tasks.prompts.chat.thought_marks import THOUGHT_KEYS
from reslens.tasks.prompts.turns import (
    Turn,
    Turns,
    split_instructions,
    system_turn,
    user_turn,
)

_INSTRUCTION, _TOOL, _UNKNOWN_ROLE = "RESLENSINSTRUCTION", "RESLENSTOOL", "reslensrole"


class Roles:
    """Each probe runs when a conversation first needs it."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def adapted(self, turns: Turns) -> Turns:
        if any(turn["role"] == "developer" for turn in turns) and not self._knows_developer:
            turns = _developer_as_system(turns)
        if any(turn.get("tool_calls") for turn in turns):
            if not self._takes_parallel_calls:
                turns = _one_call_at_a_time(turns)
            turns = [self._calling(turn) if turn.get("tool_calls") else turn for turn in turns]
        return turns

    def dropped(self, turns: Turns) -> set[str]:
        """What the template leaves out of such a conversation. Raises ChatError."""
        marked = []
        parts = {}  # a mark -> what it stands for
        for index, turn in enumerate(turns):
            copy = dict(turn)
            if turn["content"]:
                copy["content"] = f"RESLENSTURN{index}."
                is_call = "tool_calls" in turn
                part = "text beside a tool call" if is_call else f"{turn['role']} turns"
                parts[copy["content"]] = part
            if turn.get("tool_calls"):
                copy["tool_calls"] = []
                for number, call in enumerate(turn["tool_calls"]):
                    name = f"{_TOOL}{index}x{number}x"
                    copy["tool_calls"].append(_with_function(call, name=name))
                    parts[name] = "tool calls"
            marked.append(copy)
        text = self._template.prompt(self.adapted(marked))
        return {part for mark, part in parts.items() if mark not in text}

    def _calling(self, turn: Turn) -> Turn:
        adapted = dict(turn)
        if self._takes_arguments_as_text:
            adapted["tool_calls"] = [_with_spelled_arguments(call) for call in turn["tool_calls"]]
        thought = adapted.pop("reasoning_content", None)
        if thought and turn["content"] and not self._takes_thought_beside_text:
            adapted["content"] = ""
            thought += "\n\n" + turn["content"]
        if thought:
            adapted[self._thought_key] = thought
        return adapted

    @cached_property
    def _knows_developer(self) -> bool:
        """Whether it keeps the turn, and does more than print the role's name."""
        for before in ([], [system_turn(ANSWER)]):
            developer, unknown = (
                self._text([*before, {"role": role, "content": _INSTRUCTION}, user_turn(QUESTION)])
                for role in ("developer", _UNKNOWN_ROLE)
            )
            prints_the_name = developer.lower() == unknown.lower().replace(
                _UNKNOWN_ROLE, "developer"
            )
            if _INSTRUCTION not in developer or prints_the_name:
                return False
        return True

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        return not self._text(_tool_probe(1, {"a": 1}))

    @cached_property
    def _takes_parallel_calls(self) -> bool:
        if f"{_TOOL}0" not in self._tool_text(1):
            return True  # one at a time would not help
        return f"{_TOOL}1" in self._tool_text(2)

    @cached_property
    def _thought_key(self) -> str:
        for key in THOUGHT_KEYS:
            if THOUGHT in self._tool_text(1, **{key: THOUGHT}):
                return key
        return THOUGHT_KEYS[0]

    @cached_property
    def _takes_thought_beside_text(self) -> bool:
        return bool(self._tool_text(1, content=ANSWER, **{self._thought_key: THOUGHT}))

    def _tool_text(self, n_calls: int, **fields: str) -> str:
        arguments = '{"a": 1}' if self._takes_arguments_as_text else {"a": 1}
        return self._text(_tool_probe(n_calls, arguments, **fields))

    def _text(self, turns: Turns) -> str:
        """Empty where the template rejects the turns."""
        try:
            return self._template.prompt(turns, thinking=True)
        except ChatError:
            return ""


def _tool_probe(n_calls: int, arguments: Any, **fields: str) -> Turns:
    calls, results = [], []
    for number in range(n_calls):
        call_id, name = f"call0000{number}", f"{_TOOL}{number}"  # Mistral's ids have 9 characters
        function = {"name": name, "arguments": arguments}
        calls.append({"id": call_id, "type": "function", "function": function})
        results.append({"role": "tool", "content": "1", "tool_call_id": call_id, "name": "tool"})
    calling = {"role": "assistant", "content": "", "tool_calls": calls, **fields}
    return [user_turn(QUESTION), calling, *results]


def _developer_as_system(turns: Turns) -> Turns:
    """Most templates take one system turn, at the start."""
    instructions, rest = split_instructions(turns)
    if any(turn["role"] == "developer" for turn in instructions):
        instructions = [system_turn("\n\n".join(turn["content"] for turn in instructions))]
    adapted = list(instructions)
    for turn in rest:
        adapted.append(system_turn(turn["content"]) if turn["role"] == "developer" else turn)
    return adapted


def _one_call_at_a_time(turns: Turns) -> Turns:
    """Each call in a turn of its own, followed by its result."""
    adapted: list[Turn] = []
    remaining = list(turns)
    while remaining:
        turn = remaining.pop(0)
        if len(turn.get("tool_calls", ())) < 2:
            adapted.append(turn)
            continue
        results = []
        while remaining and remaining[0]["role"] == "tool":
            results.append(remaining.pop(0))
        for call in turn["tool_calls"]:
            adapted.append({**turn, "tool_calls": [call]})
            turn = {"role": "assistant", "content": ""}  # its text and thought stand once
            for result in results:
                if result.get("tool_call_id") == call.get("id"):
                    adapted.append(result)
                    results.remove(result)
                    break
        adapted += results
    return adapted


def _with_function(call: Turn, **changes: Any) -> Turn:
    return {**call, "function": {**call["function"], **changes}}


def _with_spelled_arguments(call: Turn) -> Turn:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return _with_function(call, arguments=arguments)
