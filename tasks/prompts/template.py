"""`--template`: a prompt's surroundings, with `{prompt}` or any column's name filled in."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reslens.core.errors import InputError
from reslens.tasks.data.cell_paths import parse_path
from reslens.tasks.data.example import Example
from reslens.tasks.data.source import listing
from reslens.tasks.data.values import CellError, spelled

_FIELD = re.compile(r"\{\{(?P<escaped>[^{}]+)\}\}|\{(?P<field>[^{}]+)\}")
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
        text: str,
        columns: Mapping[str, str] | None = None,
        extra: Sequence[str] = (),
        source_columns: Sequence[str] = (),
    ) -> "Template":
        """`columns` gives the source's own name for each role. Errors list `source_columns`."""
        template = Template.of(text, columns, extra)
        names = source_columns or list(template.roles)
        for field in template.placeholders():
            if not template.path(field):
                path = parse_path(field)
                raise InputError(
                    f"no column {path.column if path else field!r} for --template; the columns "
                    f"are {listing(names)}. Write {{{{{field}}}}} for the text itself"
                )
        if not template.placeholders():
            raise InputError(
                "--template must hold {prompt} or a column's name in braces; the columns are "
                + listing(names)
            )
        return template

    @staticmethod
    def of(text: str, columns: Mapping[str, str] | None, extra: Sequence[str]) -> "Template":
        named = {name: role for role, name in (columns or {}).items()}
        if "context" in named.values():  # whatever its column's name, and before another's
            named["context"] = "context"
        return Template(text, dict.fromkeys(extra, "extra") | {"prompt": "prompt"} | named)

    def placeholders(self) -> list[str]:
        fields = [match["field"] for match in _FIELD.finditer(self.text)]
        return [field for field in fields if field and self._is_placeholder(field)]

    def unknown_columns(self) -> list[str]:
        """Those that its placeholders name, and that it was not told of."""
        paths = [parse_path(field) for field in self.placeholders() if not self.path(field)]
        return list(dict.fromkeys(path.column for path in paths if path))

    def places_context(self) -> bool:
        return any(self.roles.get(field) == "context" for field in self.placeholders())

    def label(self) -> str:
        """A label such as "Question:" before the first placeholder, on its line."""
        words = self.first_words()
        return words if words.endswith(":") else ""

    def first_words(self) -> str:
        """What stands before the first placeholder, on its line."""
        return self._preface().rpartition("\n")[2].strip()

    def first_line(self) -> str:
        """Its start, up to the end of the first line that has a word and no placeholder."""
        lines = self._preface().lstrip().split("\n")[:-1]
        for number, line in enumerate(lines, 1):
            if any(character.isalpha() for character in line):
                return "\n".join(lines[:number]).rstrip()
        return ""

    def unescaped(self) -> str:
        """For a text that is not filled: `{{name}}` still spells a column's name in braces."""

        def unescape(match: re.Match[str]) -> str:
            name = match["escaped"]
            return f"{{{name}}}" if name and self.path(name) else match[0]

        return _FIELD.sub(unescape, self.text)

    def path(self, field: str) -> list[str]:
        """A column's name, then the keys and indices into its cell. Empty for no column."""
        if field in self.roles:
            return [field]
        path = parse_path(field)
        if path is None or path.column not in self.roles:
            return []
        return [path.column, *path.steps]

    def fill(self, example: Example, verbatim: bool = False) -> str:
        def value(match: re.Match[str]) -> str:
            escaped, field = match.groups()
            if escaped:
                return self._as_text(match)
            path = self.path(field)
            if not path:
                return match[0]
            try:
                cell = self._cell(example, path[0], path[1:], verbatim)
            except (LookupError, TypeError, ValueError, CellError):
                raise UnfilledError(f"--template's {{{field}}} is not in this row") from None
            if cell is None or isinstance(cell, str):
                return cell or ""
            return json.dumps(cell, ensure_ascii=False)

        return _FIELD.sub(value, self.text)

    def _preface(self) -> str:
        """What it writes before the first placeholder."""
        for match in _FIELD.finditer(self.text):
            if match["field"] and self._is_placeholder(match["field"]):
                return _FIELD.sub(self._as_text, self.text[: match.start()])
        return ""

    def _as_text(self, match: re.Match[str]) -> str:
        name = match["escaped"]
        return f"{{{name}}}" if name and self._is_placeholder(name) else match[0]

    def _is_placeholder(self, field: str) -> bool:
        """Whether a person means it as one, unlike JSON or `{0}`."""
        is_formatted = re.split("[!:]", field)[0] in self.roles  # {prompt!r}, {prompt:>10}
        return field in self.roles or is_formatted or parse_path(field) is not None

    def _cell(self, example: Example, column: str, steps: Sequence[str], verbatim: bool) -> Any:
        role = self.roles[column]
        match _CELLS.get(role, role):
            case "extra":
                cell = json.loads(example.extra).get(column)
            case "answer":
                cell = list(example.answers) if steps else next(iter(example.answers), "")
            case "prompt":
                cell = example.prompt if verbatim else example.prompt.rstrip(" \t")
            case "choices":  # they are a list of texts by now, whatever held them
                cell, steps = list(example.choices), [step for step in steps if step != "text"]
            case attribute:
                cell = getattr(example, attribute)
        for step in steps:
            if isinstance(cell, str):  # as in a CSV cell
                cell = spelled(cell, column, "")
            cell = cell[int(step)] if isinstance(cell, list) else cell[step]
        return cell
