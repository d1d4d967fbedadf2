"""The methods. The first that is wanted reads a run, and nothing else asks which one that is."""

from reslens.core.options import DECLARED, Options
from reslens.storage.records import RunInfo
from reslens.tasks.methods.choices import MultipleChoice
from reslens.tasks.methods.given import Follow, Given
from reslens.tasks.methods.method import Method
from reslens.tasks.methods.next_token import NextToken
from reslens.tasks.methods.reply import Generate, Reply
from reslens.tasks.methods.served import Served

METHODS: tuple[type[Method], ...] = (
    Follow,
    Generate,
    Served,
    MultipleChoice,
    Given,
    Reply,
    NextToken,
)


def choose_method(kind: str, options: Options, has_responses: bool = False) -> type[Method]:
    of_kind = (method for method in METHODS if method.kind == kind)
    return next(method for method in of_kind if method.wanted(options, has_responses))


def method_of(info: RunInfo) -> type[Method]:
    """The method of a stored run. One that is not named follows from its settings."""
    for method in METHODS:
        if method.name == info.settings.method:
            return method
    options = Options(**{name: value for name, value in info.settings.items() if name in DECLARED})
    return choose_method(info.kind, options)
