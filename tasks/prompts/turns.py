"""An example as a conversation."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from reslens.tasks.data.example import Example
from reslens.tasks.prompts.template import Template

Turn = Mapping[str, Any]  # as transformers' chat templates take it
Turns = Sequence[Turn]


def system_turn(text: str) -> Turn:
    return {"role": "system", "content": text}


def user_turn(text: str) -> Turn:
    return {"role": "user", "content": text}


def assistant_turn(text: str) -> Turn:
    return {"role": "assistant", "content": text}


def is_instruction(turn: Turn) -> bool:
    return turn["role"] in ("system", "developer")


def split_instructions(turns: Turns) -> tuple[Turns, Turns]:
    """The system and developer turns that open a conversation, and the rest."""
    for index, turn in enumerate(turns):
        if not is_instruction(turn):
            return turns[:index], turns[index:]
    return turns, []


def with_system_and_shots(turns: Turns, system: str | None, shots: Turns) -> Turns:
    """An example's turns after the system turn and the shots."""
    instructions, rest = split_instructions(turns)
    if system:
        instructions = [system_turn(system)]
    return [*instructions, *shots, *rest]


def tools_of(turns: Turns) -> list[Any]:
    """The definitions of the tools that may be called, which the user's last turn carries."""
    return next((turn["tools"] for turn in reversed(turns) if "tools" in turn), [])


def without_tools(turns: Turns) -> list[Turn]:
    return [{key: value for key, value in turn.items() if key != "tools"} for turn in turns]


def with_tools_in_text(turns: Turns) -> Turns:
    """With the definitions at the start of the user's first turn, where any model is given them."""
    tools = tools_of(turns)
    if not tools:
        return turns
    lines = [json.dumps(tool["function"], ensure_ascii=False) for tool in tools]
    written = without_tools(turns)
    first = next(index for index, turn in enumerate(written) if turn["role"] == "user")
    written[first] = user_turn("\n".join(["Tools:", *lines, "", written[first]["content"]]))
    return written


def turns_of(example: Example, template: Template | None, verbatim: bool = False) -> Turns:
    """The example's turns, with the template and the context in the user's last."""
    question = template.fill(example, verbatim) if template else example.prompt
    if example.context and not (template and template.places_context()):
        question = f"{example.context}\n\n{question}" if question else example.context
    if not verbatim:
        # Tokenizers attach a space to the word after it, so a trailing one derails the model.
        question = question.rstrip(" \t")
    if not example.messages:
        return [user_turn(question)]
    turns: list[dict[str, Any]] = json.loads(example.messages)
    if template or example.context:
        last_question = next(turn for turn in reversed(turns) if turn["role"] == "user")
        last_question["content"] = question
    return turns
