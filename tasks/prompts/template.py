"""`--template`: a prompt's surroundings, with `{prompt}` or any column's name filled in."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reslens.core.errors import InputError
from reslens.tasks.data.example import Example
from reslens.tasks.data.values import CellError, spelled

_FIELD = re.compile(r"\{\{([^{}]+)\}\}|\{([^{}]+)\}")
_STEP = re.compile(r"\.(\w+)|\[['\"]?([^\[\]'\"]+)['\"]?\]")
# What a person means as a placeholder, unlike JSON or `{0}`.
_PLACEHOLDER = re.compile(rf"\s*([^\W\d][\w -]*?)((?:{_STEP.pattern})*)\s*")
_CELLS = {"group": "group_id", "text": "prompt"}  # where an example holds a role, if not by name


class UnfilledError(InputError):
    """One example lacks what a placeholder names."""


@dataclass(frozen=True)
class Template:
    """Filled in one pass, so braces in a prompt stay text."""

    text: str
    roles: Mapping[str, str]  # a column's name -> its role, or "extra"

    @staticmethod
    def parse(
        text: str, columns: Mapping[str, str] | None = None, extra: Sequence[str] = ()
    ) -> "Template":
        """`columns` gives the source's own name for each role."""
        template = Template.of(text, columns, extra)
        choices = ", ".join(f"{{{name}}}" for name in template.roles)
        for field in template.placeholders():
            if not template.path(field):
                raise InputError(
                    f"--template names {{{field}}}, but the data has only {choices}; "
                    f"write {{{{{field}}}}} for the text itself"
                )
        if not template.placeholders():
            raise InputError(f"--template must hold at least one of {choices}")
        return template

    @staticmethod
    def of(text: str, columns: Mapping[str, str] | None, extra: Sequence[str]) -> "Template":
        named = {name: role for role, name in (columns or {}).items()}
        return Template(text, dict.fromkeys(extra, "extra") | {"prompt": "prompt"} | named)

    def placeholders(self) -> list[str]:
        fields = (found[2] for found in _FIELD.finditer(self.text) if found[2])
        return [field for field in fields if self._is_meant(field)]

    def opening(self) -> str:
        """A label such as "Question:" before the first placeholder, on its line."""
        before = self.text.partition(f"{{{self.placeholders()[0]}}}")[0]
        label = before.rpartition("\n")[2].strip()
        return label if label.endswith(":") else ""

    def unescaped(self) -> str:
        """For a text that is not filled: `{{name}}` still spells a column's name in braces."""
        return _FIELD.sub(lambda f: f[0][1:-1] if f[1] and self.path(f[1]) else f[0], self.text)

    def path(self, field: str) -> list[str]:
        """A column's name, then the keys and indices into its cell. Empty for no column."""
        if field in self.roles:
            return [field]
        found = _PLACEHOLDER.fullmatch(field)
        if not found or found[1] not in self.roles:
            return []
        return [found[1], *(key or index for key, index in _STEP.findall(found[2]))]

    def fill(self, example: Example) -> str:
        def value(found: re.Match[str]) -> str:
            escaped, field = found.groups()
            if escaped:
                return f"{{{escaped}}}" if self._is_meant(escaped) else found[0]
            if not (path := self.path(field)):
                return found[0]
            try:
                cell = self._cell(example, *path)
            except (LookupError, TypeError, ValueError, CellError):
                raise UnfilledError(f"--template's {{{field}}} is not in this row") from None
            if cell is None or isinstance(cell, str):
                return cell or ""
            return json.dumps(cell, ensure_ascii=False)

        return _FIELD.sub(value, self.text)

    def _is_meant(self, field: str) -> bool:
        formatted = re.split("[!:]", field)[0] in self.roles  # {prompt!r}, {prompt:>10}
        return field in self.roles or formatted or bool(_PLACEHOLDER.fullmatch(field))

    def _cell(self, example: Example, name: str, *steps: str) -> Any:
        match role := _CELLS.get(self.roles[name], self.roles[name]):
            case "extra":
                cell = json.loads(example.extra).get(name)
            case "answer":
                cell = list(example.answers) if steps else next(iter(example.answers), "")
            case "prompt":
                cell = example.prompt.rstrip(" \t")
            case "choices":  # they are a list of texts by now, whatever held them
                cell, steps = list(example.choices), tuple(step for step in steps if step != "text")
            case _:
                cell = getattr(example, role)
        for step in steps:
            cell = spelled(cell, name, "") if isinstance(cell, str) else cell  # as in a CSV cell
            cell = cell[int(step)] if isinstance(cell, list) else cell[step]
        return cell
