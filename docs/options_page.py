"""Write docs/reference/options.md from the commands' declarations: `make docs`."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from typer.main import get_group

from reslens.cli.main import app

PAGE = Path(__file__).parent / "reference" / "options.md"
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
    """Each option once, under all the commands that declare it alike."""
    commands = get_group(app).commands
    commands_with: dict[str, list[str]] = defaultdict(list)
    for name, command in commands.items():
        for option in filter(_is_option, command.params):
            if not option.hidden:
                commands_with[f"- `{_usage(option)}`: {_meaning(option)}"].append(name)
    lines_under: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for line, names in commands_with.items():
        lines_under[tuple(names)].append(line)
    yield "\n## Options\n\nEach stands under the commands that take it."
    place = list(commands).index
    for heading in sorted(lines_under, key=lambda names: [place(name) for name in names]):
        yield f"\n### {', '.join(heading)}\n"
        yield from sorted(lines_under[heading])


def _is_option(parameter: Any) -> bool:
    return bool(parameter.param_type_name == "option")


def _usage(option: Any) -> str:
    return f"{option.opts[0]} {option.metavar or ''}".strip()


def _meaning(option: Any) -> str:
    default = f"Default: {option.default}." if option.default else ""
    return f"{option.help or ''} {default}".strip()


if __name__ == "__main__":
    PAGE.write_text(options_page())
