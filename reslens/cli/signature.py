"""A command's parameters, from the declared options."""

import functools
import inspect
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from typer import Argument, Context, Option

from reslens.core.option_parsing import keywords, parse_options
from reslens.core.options import DECLARED, Group, flag, names_of
from reslens.core.terminal import unescape
from reslens.tasks.grading.rules import MATCH_RULES

Command = Callable[..., None]

Run = Annotated[str, Argument(help="A run's name, its id or the id's beginning, or `latest`.")]
Db = Annotated[
    Path | None,
    Option(metavar="FILE", help="The database. Default: $RESLENS_DB, or results/results.duckdb."),
]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON value.")]
Detector = Annotated[
    str | None,
    Option(metavar="FILE|ready", help="Add probabilities of error, from `reslens calibrate`."),
]
DryRun = Annotated[bool, Option("--dry-run", help="Print the plan, and load no weights.")]
By = Annotated[
    list[str] | None,
    Option(
        metavar="COLUMN",
        help="Each signal's AUC for each value of this column of the data, and within its values. "
        "A,B crosses two. The figures are stored, in the view `slices`.",
    ),
]


def with_options(*groups: type[Group] | str) -> Callable[[Command], Command]:
    """Give a command these options, or groups of them. It gets them checked, as `options`.

    If it has a parameter `config`, that file fills in whatever was not typed.
    """
    names = names_of(*groups)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def parsed(ctx: Context, **given: Any) -> None:
            given |= {name: _meant(name, given[name]) for name in names}
            if given.get("config"):
                given |= _from_file(given["config"], ctx)
            options = parse_options(**{name: given.pop(name) for name in names})
            _set_verbosity(options.verbose)
            command(options=options, **given)

        parameters = [inspect.Parameter("ctx", inspect.Parameter.KEYWORD_ONLY, annotation=Context)]
        parameters += [
            parameter.replace(kind=parameter.KEYWORD_ONLY)
            for parameter in inspect.signature(command).parameters.values()
            if parameter.name != "options"
        ]
        for parameter in keywords({name: _annotation(name) for name in names}):
            parameters.append(parameter.replace(default=_typed_default(parameter.default)))
        parsed.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        parsed.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return parsed

    return decorate


def _from_file(config: Path, context: Context) -> dict[str, Any]:
    from reslens.workflows.job.experiment_file import read_experiment

    sources = {name: context.get_parameter_source(name) for name in context.params}
    typed = [name for name, source in sources.items() if source and source.name == "COMMANDLINE"]
    return read_experiment(config, typed)


def _annotation(name: str) -> Any:
    declared = DECLARED[name]
    kind: Any = declared.type
    metavar = "|".join(MATCH_RULES) if name == "match" else declared.metadata["metavar"]
    for part in (kind, *get_args(kind)):
        if get_origin(part) is Literal:  # checked with the rest, so that all errors read alike
            kind, metavar = str | None, "|".join(get_args(part))
    if declared.default == ():  # it may be repeated
        kind = list[str] | None
    elif kind is Any:
        kind = str | None
    return Annotated[kind, Option(flag(name), metavar=metavar, help=declared.metadata["help"])]


def _typed_default(default: Any) -> Any:
    if default is True:  # its flag turns it off
        return False
    return None if default == () else default


def _meant(name: str, typed: Any) -> Any:
    if DECLARED[name].default is True:
        return not typed
    return unescape(typed) if name == "template" and typed else typed


def _set_verbosity(verbose: bool) -> None:
    if verbose:
        logging.getLogger("reslens").setLevel(logging.DEBUG)
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "info")
    else:
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
