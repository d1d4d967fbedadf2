"""Which step of which training a model is, as its folder or its revision names it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from reslens.tasks.report.wording import last_part

# checkpoint-500, pythia-160m@step1000, global_step_40, iter_0001000, intermediate-step-50K-105b
_STEP = re.compile(
    r"(?<![a-z])(?:checkpoint|ckpt|(?:global_)?step|iter)[-_=]?(?P<number>\d{1,12})(?P<k>k\b)?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Checkpoint:
    training: str  # a short name, which no other training of the comparison has
    step: int


def checkpoints_of(models: Sequence[str]) -> list[Checkpoint | None]:
    """None for a name without a step, and for all unless some training has two steps.

    Names that are the same up to their step belong to one training.
    """
    stems: dict[str, str] = {}
    steps: dict[str, int] = {}
    for model in models:
        if matches := list(_STEP.finditer(model)):
            last = matches[-1]
            stems[model] = model[: last.start()].rstrip("/@-_").removeprefix("./")
            steps[model] = int(last["number"]) * (1000 if last["k"] else 1)
    points = {(stems[model], steps[model]) for model in steps}
    if len(points) == len(set(stems.values())):
        return [None] * len(models)
    names = _short_names(list(dict.fromkeys(stems.values())))
    return [
        Checkpoint(names[stems[model]], steps[model]) if model in steps else None
        for model in models
    ]


def _short_names(stems: Sequence[str]) -> dict[str, str]:
    """A page is passed on, so it names one folder at most, and only to tell trainings apart."""
    if len(stems) == 1:
        return {stems[0]: ""}
    names = [last_part(stem) for stem in stems]
    if "" in names or len(set(names)) < len(names):
        names = [f"training {number}" for number in range(1, len(stems) + 1)]
    return dict(zip(stems, names, strict=True))
