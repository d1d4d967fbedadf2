"""Write docs/reference/options.md from the commands' declarations: `make docs`."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from typer.main import get_group

from reslens.cli.help_sections import OPTION_SECTIONS, section_of
from reslens.cli.main import app

PAGE = Path(__file__).parent / "reference" / "options.md"
_COMMON = "The main ones"
OPENING = """\
# Commands and options

<!-- `make docs` writes this page from the declarations. -->

Results go to standard output, and progress and warnings to standard error. A RUN is a name,
`latest`, or an id's first characters. The exit code is 0 when done, 1 on failure or when nothing
could be scored, 2 for bad usage or input, 3 over `--max-flagged`, and 130 after Ctrl-C.

`RESLENS_CACHE` names where EPIE, fonts and facts about models are kept (`~/.cache/reslens`).
`RESLENS_EPIE_DIR` names a checkout of EPIE, which saves its download.
"""


def options_page() -> str:
    return "\n".join([OPENING, *_command_table(), *_option_lists()]) + "\n"


def _command_table() -> Iterator[str]:
    yield "## Commands\n\n| command | does |\n| --- | --- |"
    for name, command in get_group(app).commands.items():
        arguments = [one.name.upper() for one in command.params if one.name and not _is_option(one)]
        first_paragraph = (command.help or "").partition("\n\n")[0]
        yield f"| `{' '.join([name, *arguments])}` | {first_paragraph} |"


def _option_lists() -> Iterator[str]:
    """Each option once: by its subject as in `--help`, or else under the commands that have it."""
    commands_with: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, command in get_group(app).commands.items():
        for option in filter(_is_option, command.params):
            if not option.hidden:
                line = f"- `{_usage(option)}`: {_meaning(option)}"
                commands_with[str(option.name), line].append(name)
    first, *subjects = OPTION_SECTIONS
    lines_under: dict[str, list[str]] = {title: [] for title in (_COMMON, *subjects)}
    for (option_name, line), names in commands_with.items():
        title = section_of(option_name)
        if "run" not in names:
            title = ", ".join(f"`{name}`" for name in names)
        lines_under.setdefault(_COMMON if title == first else title, []).append(line)
    yield "\n## Options of `run`\n\nA command's `--help` shows which of these it shares."
    for index, (title, lines) in enumerate(lines_under.items()):
        if index == len(OPTION_SECTIONS):
            yield "\n## Options of other commands"
        yield f"\n### {title}\n"
        yield from lines


def _is_option(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "option")


def _usage(option: Any) -> str:
    return f"{option.opts[0]} {option.metavar or ''}".strip()


def _meaning(option: Any) -> str:
    default = f"Default: {option.default}." if option.default else ""
    return f"{option.help or ''} {default}".strip()


if __name__ == "__main__":
    PAGE.write_text(options_page())
