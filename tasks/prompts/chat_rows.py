"""What a run's rows hold that bears on the chat template. Rows of one shape are tried once."""

import json
import logging
from collections import Counter
from dataclasses import dataclass, field

import pyarrow as pa

from reslens.tasks.prompts.chat import Chat
from reslens.tasks.prompts.chat_template import ChatError
from reslens.tasks.prompts.turns import Turns, user_turn

_log = logging.getLogger(__name__)
_Shape = tuple[tuple[str, bool, int], ...]  # each turn's role, whether it has text, its calls


@dataclass
class ConversationShapes:
    first: dict[_Shape, Turns] = field(default_factory=dict)
    rows: Counter[_Shape] = field(default_factory=Counter)


def conversation_shapes(examples: pa.Table) -> ConversationShapes:
    shapes = ConversationShapes()
    for chunk in examples["messages"].chunks:
        for messages in chunk.to_pylist():
            turns = json.loads(messages) if messages else [user_turn("Hello")]
            shape = tuple(
                (turn["role"], bool(turn["content"]), len(turn.get("tool_calls", ())))
                for turn in turns
            )
            shapes.first.setdefault(shape, turns)
            shapes.rows[shape] += 1
    return shapes


def warn_of_dropped_turns(chat: Chat, shapes: ConversationShapes) -> None:
    rows_without: Counter[str] = Counter()
    for shape, turns in shapes.first.items():
        try:
            dropped = chat.roles.dropped(chat.conversation(turns))
        except ChatError:  # such a row is skipped, with the template's reason
            continue
        for part in dropped:
            rows_without[part] += shapes.rows[shape]
    for part, n_rows in sorted(rows_without.items()):
        _log.warning(
            "the chat template drops %s, so in %d of %d rows the model does not see all of the "
            "conversation",
            part,
            n_rows,
            shapes.rows.total(),
        )
