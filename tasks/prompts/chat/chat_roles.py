"""A conversation in the form that one chat template takes, so that the model is given all of it."""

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
    assistant_turn,
    is_instruction,
    split_instructions,
    system_turn,
    user_turn,
    with_tools_in_text,
)

_INSTRUCTION, _TOOL, _UNKNOWN_ROLE = "RESLENSINSTRUCTION", "RESLENSTOOL", "reslensrole"
_DEFINITION = "RESLENSDEFINITION"
_DEFINITIONS, _CALLS, _TEXT_BESIDE_CALL = "tools", "tool calls", "text beside a tool call"

# Each turn's role, whether it has text, its number of calls, and whether it defines tools.
Shape = tuple[tuple[str, bool, int, bool], ...]


def shape_of(turns: Turns) -> Shape:
    return tuple(
        (turn["role"], bool(turn["content"]), len(turn.get("tool_calls", ())), "tools" in turn)
        for turn in turns
    )


class Roles:
    """Each probe runs when a conversation first needs it."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._dropped: dict[Shape, set[str]] = {}

    def adapted(self, turns: Turns) -> Turns:
        """What the template would drop is written into turns that it keeps. Raises ChatError."""
        if _DEFINITIONS in self.dropped(turns):
            turns = with_tools_in_text(turns)
        if self.dropped(turns) == {_TEXT_BESIDE_CALL}:
            parted = _text_before_calls(turns)
            turns = parted if self._text(self._in_its_form(parted)) else turns
        if self.dropped(turns) & {_CALLS, _TEXT_BESIDE_CALL, "tool turns"}:
            turns = _joined([_tool_use_as_text(turn) for turn in turns])
        if self.dropped(turns) & {"system turns", "developer turns"}:
            turns = _joined([_instruction_as_users(turn) for turn in turns])
        if dropped := self.dropped(turns):
            raise ChatError(f"the chat template drops {' and '.join(sorted(dropped))}")
        return self._in_its_form(turns)

    def dropped(self, turns: Turns) -> set[str]:
        """What the template leaves out of conversations of this shape."""
        shape = shape_of(turns)
        if shape not in self._dropped:
            marked, parts = _with_marks(turns)
            text = self._text(self._in_its_form(marked), thinking=False)
            # A conversation that the template rejects is skipped, with the template's reason.
            self._dropped[shape] = {
                part for mark, part in parts.items() if text and mark not in text
            }
        return self._dropped[shape]

    def _in_its_form(self, turns: Turns) -> Turns:
        if any(turn["role"] == "developer" for turn in turns) and not self._knows_developer:
            turns = _developer_as_system(turns)
        if any(turn.get("tool_calls") for turn in turns):
            if not self._takes_parallel_calls:
                turns = _one_call_at_a_time(turns)
            turns = [self._calling(turn) if turn.get("tool_calls") else turn for turn in turns]
        return turns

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

    def _text(self, turns: Turns, thinking: bool = True) -> str:
        """Empty where the template rejects the turns."""
        try:
            return self._template.prompt(turns, thinking)
        except ChatError:
            return ""


def _with_marks(turns: Turns) -> tuple[Turns, dict[str, str]]:
    """The turns with a mark in place of each of their parts, and what each mark stands for."""
    marked, parts = [], {}
    for index, turn in enumerate(turns):
        copy = dict(turn)
        if turn["content"]:
            copy["content"] = f"RESLENSTURN{index}."
            is_call = "tool_calls" in turn
            parts[copy["content"]] = _TEXT_BESIDE_CALL if is_call else f"{turn['role']} turns"
        if turn.get("tool_calls"):
            copy["tool_calls"] = []
            for number, call in enumerate(turn["tool_calls"]):
                name = f"{_TOOL}{index}x{number}x"
                copy["tool_calls"].append(_with_function(call, name=name))
                parts[name] = _CALLS
        if "tools" in turn:
            copy["tools"] = [_with_function(turn["tools"][0], name=_DEFINITION)]
            parts[_DEFINITION] = _DEFINITIONS
        marked.append(copy)
    return marked, parts


def _text_before_calls(turns: Turns) -> Turns:
    """What the assistant says as it calls a tool, in a turn of its own."""
    adapted: list[Turn] = []
    for turn in turns:
        if turn["content"] and "tool_calls" in turn:
            adapted += [assistant_turn(turn["content"]), {**turn, "content": ""}]
        else:
            adapted.append(turn)
    return adapted


def _tool_use_as_text(turn: Turn) -> Turn:
    """The assistant writes its calls as JSON, and the user tells their results."""
    if turn["role"] == "tool":
        return user_turn(f"Result of {turn.get('name', 'the tool')}: {turn['content']}")
    if "tool_calls" not in turn:
        return turn
    calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn["tool_calls"]]
    return assistant_turn("\n".join([turn["content"], *calls]).lstrip())


def _instruction_as_users(turn: Turn) -> Turn:
    return user_turn(turn["content"]) if is_instruction(turn) else turn


def _joined(turns: Turns) -> Turns:
    """One speaker's turns in a row as one, since many templates want the speakers to alternate."""
    joined: list[Turn] = []
    for turn in turns:
        before = joined[-1] if joined else None
        if before and before["role"] == turn["role"] != "tool" and "tool_calls" not in before:
            joined[-1] = {**before, **turn, "content": f"{before['content']}\n\n{turn['content']}"}
        else:
            joined.append(turn)
    return joined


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
