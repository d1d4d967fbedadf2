"""From a command's flat options, or Python's keywords, to the records that a sweep takes."""

from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any

from reslens.core.errors import InputError
from reslens.core.options import Settings, plain
from reslens.tasks.data.source import DataSource
from reslens.workflows.resources import Resources
from reslens.workflows.sweep import Sweep

_COLUMNS = ("prompt_column", "answer_column", "group_column", "text_column")
_SCORING = ("template", "chat", "bos", "match", "single_token", "max_new_tokens")


def score_request(
    models: Sequence[Any], datasets: Sequence[Any], **options: Any
) -> tuple[Sweep, Resources]:
    settings = Settings(**_taker(options)(*_SCORING))
    return request(models, datasets, settings, **options)


def request(
    models: Sequence[Any], datasets: Sequence[Any], settings: Settings, **options: Any
) -> tuple[Sweep, Resources]:
    take = _taker(options)
    data = take(*_COLUMNS, "split", "sheet", "encoding", "limit")
    data |= {
        "config": options.pop("dataset_config", None),
        "needs_answers": settings.kind == "score",
    }
    sources = [DataSource(dataset, **data) for dataset in datasets]
    sweep = Sweep(
        models, sources, settings, **take("revision", "dtype", "trust_remote_code", "detector")
    )
    resources = Resources(**take(*(field.name for field in fields(Resources))))
    if options:
        raise InputError(f"there is no option {min(options)!r}; see `reslens run --help`")
    return sweep, resources


def _taker(options: dict[str, Any]) -> Callable[..., dict[str, Any]]:
    """Removes the named options, and returns those that were set."""

    def take(*names: str) -> dict[str, Any]:
        found = {name: options.pop(name, None) for name in names}
        return {name: plain(value) for name, value in found.items() if value is not None}

    return take
