"""A stored example as the model was asked it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from reslens.storage.records import RunInfo
from reslens.tasks.data.example import Example
from reslens.tasks.prompts.template import Template, UnfilledError
from reslens.tasks.prompts.turns import Turns, split_instructions, system_turn, turns_of, user_turn


def as_asked(info: RunInfo, row: Mapping[str, Any]) -> Turns:
    """The turns before a row of `predictions`, with template and system turn, but no shots.

    Format 1 did not record which column a placeholder names, and may get its bare prompt.
    """
    settings = info.settings
    example = Example(
        example_id=row["example_id"],
        prompt=row["prompt"],
        answers=row["answers"] or (),
        group_id=row["group_id"],
        extra=row["extra"],
        messages=row["messages"],
        response=row["emitted"],
        label=row["correct"],
        choices=row.get("choices") or (),
        context=row["context"],
    )
    is_bare = not example.messages and not example.context
    turns = [user_turn(example.prompt)] if is_bare else turns_of(example, None)
    if settings.get("template"):
        extra_columns = list(json.loads(example.extra))
        template = Template.of(
            settings["template"], settings.get("template_columns"), extra_columns
        )
        if all(map(template.path, template.placeholders())):
            with suppress(UnfilledError):
                turns = turns_of(example, template, bool(settings.get("verbatim")))
    if system := settings.get("system"):
        _, rest = split_instructions(turns)
        return [system_turn(system), *rest]
    return turns
