"""How `--help` is laid out: what most people need first, the rest by subject, then an example."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

from reslens.core import options
from reslens.core.options import names_of

_COMMAND_SECTIONS = {
    "Start with": ("run", "verify", "inspect", "diff"),
    "Stored runs": ("runs", "report", "sql", "table", "grade", "export", "merge", "delete"),
    "Detectors and your own scores": ("calibrate", "serve", "evaluate"),
    "Models and devices": ("generate", "fit-lens", "check"),
}
# An option stands in the first section that names it, and one that none names among the first.
_FIRST = "Options"
OPTION_SECTIONS = {
    _FIRST: ["limit", "match", "chat", "address"],
    "Reading the data": names_of(options.DataOptions),
    "Prompts and replies": names_of(options.Prompting, options.Shots, options.Sampling),
    "Grading": names_of(options.Grading, "single_token", "choice_score"),
    "Signals and layers": names_of(options.Scoring, options.OwnSignals, options.LensOption),
    "The model": names_of(options.ModelOptions),
    "Replies from a server": names_of(options.Serving, options.ServerLoad),
    "Hardware and clusters": names_of(options.Resources),
}
_MOST_IN_ONE_LIST = 14

_GPT2 = "--model openai-community/gpt2"
EXAMPLES = {
    "run": f"{_GPT2} --dataset idioms --name first",
    "verify": "--dataset examples/rag_log.jsonl",
    "inspect": f'"The Eiffel Tower is in" {_GPT2}',
    "diff": "first latest",
    "runs": "--json",
    "report": "latest",
    "sql": '"SELECT prompt, emitted FROM predictions WHERE NOT correct"',
    "table": "latest --format latex",
    "grade": "latest --match text",
    "export": "latest --format csv",
    "merge": "other/results.duckdb",
    "delete": "first",
    "calibrate": "latest --out detector.json",
    "serve": "--port 8000",
    "evaluate": "latest --against entropy",
    "generate": f'"Alan Turing" {_GPT2}',
    "fit-lens": f"{_GPT2} --dataset epie-sentences --out lens.safetensors",
    "check": "--dtype bfloat16",
}


class SectionedGroup(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for title, names in _COMMAND_SECTIONS.items():
            purposes = [str(self.commands[name].help).partition("\n\n")[0] for name in names]
            with formatter.section(title):
                formatter.write_dl(list(zip(names, purposes, strict=True)))

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_example("run", formatter)


class SectionedCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        parameters = self.get_params(ctx)
        sections: dict[str, list[tuple[str, str]]] = {
            title: [] for title in ("Arguments", *OPTION_SECTIONS)
        }
        for parameter in parameters:
            if parameter.param_type_name == "argument":
                title = "Arguments"
            elif len(parameters) > _MOST_IN_ONE_LIST:
                title = section_of(str(parameter.name))
            else:
                title = _FIRST
            if entry := parameter.get_help_record(ctx):
                sections[title].append(entry)
        for title, entries in sections.items():
            if entries:
                with formatter.section(title):
                    formatter.write_dl(entries)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        _write_example(str(self.name), formatter)


def section_of(option: str) -> str:
    return next((title for title, names in OPTION_SECTIONS.items() if option in names), _FIRST)


def _write_example(command: str, formatter: Any) -> None:
    """On one line however long, so that it can be copied."""
    with formatter.section("Example"):
        formatter.write(f"  reslens {command} {EXAMPLES[command]}\n")
