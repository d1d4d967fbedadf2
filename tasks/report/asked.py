"""A stored example as the model was asked it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from reslens.storage.records import RunInfo
from reslens.tasks.prompts.chat import Turns
from reslens.tasks.prompts.encoding import turns_of
from reslens.tasks.prompts.template import Template, UnfilledError


def as_asked(info: RunInfo, row: Mapping[str, Any]) -> Turns:
    """The turns before a row of `predictions`, with template and system turn, but no shots.

    Format 1 did not record which column a placeholder names, and may get its bare prompt.
    """
    settings = info.settings
    turns = turns_of(row, None) if row["messages"] else [{"role": "user", "content": row["prompt"]}]
    if text := settings.get("template"):
        template = Template.of(
            text, settings.get("template_columns"), list(json.loads(row["extra"]))
        )
        if all(map(template.path, template.placeholders())):
            with suppress(UnfilledError):
                more = {"response": row["emitted"], "label": row["correct"]}
                turns = turns_of({**more, **row}, template)
    if system := settings.get("system"):
        others = (turn for turn in turns if turn["role"] != "system")
        return [{"role": "system", "content": system}, *others]
    return turns
