"""The methods. The first that is wanted reads a run, and nothing else asks which one that is."""

from reslens.core.options import DECLARED, Options
from reslens.storage.records import RunInfo
from reslens.tasks.methods.choices import Choices
from reslens.tasks.methods.given import Follow, Given
from reslens.tasks.methods.method import Method
from reslens.tasks.methods.next_token import NextToken
from reslens.tasks.methods.reply import Generate, Reply

METHODS: tuple[type[Method], ...] = (Follow, Generate, Choices, Given, Reply, NextToken)


def choose_method(kind: str, options: Options) -> type[Method]:
    return next(method for method in METHODS if method.kind == kind and method.wanted(options))


def method_of(info: RunInfo) -> type[Method]:
    """The method of a stored run."""
    named = (method for method in METHODS if method.name == info.settings.get("method"))
    options = Options(**{name: value for name, value in info.settings.items() if name in DECLARED})
    return next(named, None) or choose_method(info.kind, options)
