"""Options as the keyword parameters of a function's signature."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from reslens.core.options import DECLARED

T = TypeVar("T")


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
