"""`--template`: a prompt's surroundings, with `{prompt}` or any column's name filled in."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reslens.core.errors import InputError

_FIELD = re.compile(r"\{\{([^{}]+)\}\}|\{([^{}]+)\}")


@dataclass(frozen=True)
class Template:
    """Filled in one pass, so braces in a prompt stay text."""

    text: str
    roles: Mapping[str, str]  # a name in braces -> "prompt", "answer", "group" or "extra"

    @staticmethod
    def parse(
        text: str, columns: Mapping[str, str] | None = None, extra: Sequence[str] = ()
    ) -> "Template":
        """`columns` gives the source's own names for its prompt, answer and group."""
        roles = dict.fromkeys(extra, "extra") | {"prompt": "prompt"}
        for role, name in (columns or {}).items():
            roles[name] = "prompt" if role == "text" else role
        named = [found[2] for found in _FIELD.finditer(text) if found[2]]
        choices = ", ".join(f"{{{name}}}" for name in roles)
        for name in named:
            if name.isidentifier() and name not in roles:
                raise InputError(
                    f"--template names {{{name}}}, but the data has only {choices}; "
                    f"write {{{{{name}}}}} for the text itself"
                )
        if not roles.keys() & set(named):
            raise InputError(f"--template must hold at least one of {choices}")
        return Template(text, roles)

    def fill(self, example: Mapping[str, Any]) -> str:
        def value(found: re.Match[str]) -> str:
            escaped, name = found.groups()
            if escaped:
                return f"{{{escaped}}}" if escaped.isidentifier() else found[0]
            match self.roles.get(name):
                case "prompt":
                    return str(example["prompt"]).rstrip(" \t")
                case "answer":
                    return str(next(iter(example["answers"]), ""))
                case "group":
                    return str(example["group_id"])
                case "extra":
                    cell = json.loads(example["extra"]).get(name)
                    if cell is None or isinstance(cell, str):
                        return cell or ""
                    return json.dumps(cell, ensure_ascii=False)
            return found[0]

        return _FIELD.sub(value, self.text)
