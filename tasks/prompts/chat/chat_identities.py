"""What a chat adds to a run's id.

Earlier releases knew <think> alone, and took the generation prompt as an answer's start. A run
gets a further entry only where that gave other tokens, so that every other run keeps its id.
"""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from reslens.core.options import Settings
from reslens.tasks.prompts.chat.chat import Chat
from reslens.tasks.prompts.chat.chat_template import ANSWER, DATE, THOUGHT, ChatError
from reslens.tasks.prompts.reply_form import THINK_TAGS
from reslens.tasks.prompts.turns import Turns, assistant_turn, user_turn

_HELLO = [user_turn("Hello")]


def template_identities(chat: Chat, settings: Settings, has_responses: bool) -> dict[str, Any]:
    identities: dict[str, Any] = {}
    if chat.template.prints_date:
        identities["chat_date"] = f"{DATE:%Y-%m-%d}"
    earlier_prompt = _earlier_prompt(chat, settings.thinking)
    if earlier_prompt != _earlier_prompt(chat, thinking=True):
        identities["thinking"] = False

    writes_after_prompt = settings.samples or not has_responses
    if writes_after_prompt and chat.asking(_HELLO) != earlier_prompt:
        identities["answer_start"] = "template"
    if has_responses and _moves_given_answer(chat, ANSWER):
        identities["answer_start"] = "template"
    if settings.p_true and chat.asking(_HELLO, False) != _earlier_prompt(chat, thinking=False):
        identities["answer_start"] = "template"

    thought = chat.form.thought
    has_other_marks = thought and (thought.start, thought.end) != (THINK_TAGS.start, THINK_TAGS.end)
    if writes_after_prompt and settings.thinking and has_other_marks:
        identities["thought_marks"] = "template"
    return identities


def row_identities(
    chat: Chat, settings: Settings, conversations: Iterable[Turns], responses: pa.ChunkedArray
) -> dict[str, Any]:
    identities: dict[str, Any] = {}
    if any(_moves_developer_turn(chat, settings, turns) for turns in conversations):
        identities["developer_turn"] = "system"
    texts = responses.drop_null().to_pylist()
    has_thoughts = any(chat.form.reply.split(text).thought.strip() for text in texts)
    logged = THINK_TAGS.opening + THOUGHT + THINK_TAGS.closing + ANSWER
    if has_thoughts and _moves_given_answer(chat, logged):
        identities["given_thoughts"] = "template"
    # White space that merged with the prompt's last token took it from the samples' prompt too.
    if settings.samples and any(chat.as_written(text)[:1].isspace() for text in texts):
        identities["samples_prompt"] = "whole"
    return identities


def _earlier_prompt(chat: Chat, thinking: bool) -> str:
    prompt = _earlier_text(chat, _HELLO, True, thinking)
    if not thinking and THINK_TAGS.is_open_in(prompt):
        return prompt + THINK_TAGS.closing
    return prompt


def _earlier_text(chat: Chat, turns: Turns, generation_prompt: bool, thinking: bool) -> str:
    """Empty where the template rejected the turns."""
    variables = {"enable_thinking": thinking}
    try:
        return chat.template.render(chat.conversation(turns), generation_prompt, variables)
    except ChatError:
        return ""


def _moves_given_answer(chat: Chat, response: str) -> bool:
    transcript = _earlier_text(chat, [*_HELLO, assistant_turn(response)], False, False)
    earlier_head = transcript.rpartition(ANSWER)[0]
    head, _ = chat.answered(_HELLO, response)
    return head.rstrip(" ") != earlier_head.rstrip(" ")


def _moves_developer_turn(chat: Chat, settings: Settings, turns: Turns) -> bool:
    if not any(turn["role"] == "developer" for turn in turns):
        return False
    if settings.system or chat.shots:  # it stood after them
        return True
    try:
        return chat.template.prompt(turns) != chat.template.prompt(chat.roles.adapted(turns))
    except ChatError:
        return True
