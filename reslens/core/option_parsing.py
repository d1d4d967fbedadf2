"""From the values that a user gives to checked `Options`, and options as keyword parameters."""

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, TypeVar

from reslens.core.errors import InputError
from reslens.core.options import DECLARED, Options, flag

# An option that means nothing without another.
_NEEDS = {
    "shots_from": "shots",
    "shots_split": "shots",
    "sample_temperature": "samples",
    "server_model": "server",
    "judge_server": "judge_model",
}

T = TypeVar("T")


def parse_options(allowed: Iterable[str] = DECLARED, /, **given: Any) -> Options:
    """Check each value and how they go together. None stands for an option that is not given."""
    unknown = given.keys() - set(allowed)
    if unknown:
        raise InputError(f"there is no option {min(unknown)!r}; there are {', '.join(allowed)}")
    checked = {
        name: checked_option(name, value)
        for name, value in given.items()
        if value is not None and value is not DECLARED[name].default
    }
    options = Options(**checked)
    for name in options.changed(*_NEEDS):
        if not options.changed(_NEEDS[name]):
            raise InputError(f"{flag(name)} goes with {flag(_NEEDS[name])}")
    if options.entailment_model and not (options.samples or options.context_column):
        raise InputError("--entailment-model goes with --samples or --context-column")
    if options.grader and options.match:
        raise InputError("--grader takes the place of --match; give one of them")
    _check_servers(options)
    options.worker_range()
    gpus = options.gpus_per_replica
    if gpus and gpus > 1 and gpus % 1:
        raise InputError("--gpus-per-replica is a share of one GPU, or a whole number")
    if options.device == "cpu" and (gpus or options.gpu_memory):
        raise InputError("--gpus-per-replica and --gpu-memory do not go with --device cpu")
    return options


def _check_servers(options: Options) -> None:
    if options.judge_model and options.match != "judge":
        raise InputError("--judge-model goes with --match judge")
    serves_the_judge = options.match == "judge" and not options.judge_server
    if options.server and not (options.server_model or serves_the_judge):
        raise InputError("--server goes with --server-model, or is the server of --match judge")
    if options.changed("server_concurrency") and not (options.server or options.judge_server):
        raise InputError("--server-concurrency goes with --server or --judge-server")


def checked_option(name: str, given: Any) -> Any:
    import pydantic  # too slow for --help

    declared = DECLARED[name]
    tidy = declared.metadata["tidy"]
    if declared.type is Any:
        return tidy(given) if tidy else given
    value = given.item() if getattr(given, "shape", None) == () else given  # numpy's numbers
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if tidy:
        value = tidy(value)
    kind: Any = Annotated[declared.type, pydantic.Field(**declared.metadata["limits"])]
    try:  # 1 may stand for True, but "no" and "5" are text
        return pydantic.TypeAdapter(kind).validate_python(value, strict=type(value) in (str, bool))
    except pydantic.ValidationError as error:
        cause = error.errors()[0]["msg"].replace("Input", "it")
        raise InputError(f"{flag(name)} {given!s:.60}: {cause}") from None


def taking(names: Iterable[str]) -> Callable[[T], T]:
    """Show in a function's signature which options its `**options` are."""

    def decorate(function: Any) -> Any:
        signature = inspect.signature(function)
        *named, var_keyword = signature.parameters.values()
        added = keywords({name: DECLARED[name].type for name in names})
        function.__signature__ = signature.replace(parameters=[*named, *added, var_keyword])
        return function

    return decorate


def keywords(annotations: Mapping[str, Any]) -> list[inspect.Parameter]:
    kind = inspect.Parameter.KEYWORD_ONLY
    return [
        inspect.Parameter(name, kind, default=DECLARED[name].default, annotation=annotation)
        for name, annotation in annotations.items()
    ]
