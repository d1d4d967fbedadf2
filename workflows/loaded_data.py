"""A data set as a job's examples."""

from collections.abc import Callable
from typing import Any

from reslens.core.options import Options
from reslens.tasks.data.load import load_examples
from reslens.tasks.data.source import DataSource
from reslens.tasks.methods.registry import choose_method
from reslens.workflows.job import Data


def load_data(kind: str, dataset: Any, options: Options, warn: Callable[[str], None]) -> Data:
    free_text = choose_method(kind, options).free_text
    loaded = load_examples(DataSource.within(options, dataset=dataset, needs_answers=not free_text))
    for warning in loaded.warnings:
        warn(warning)
    reads_solutions = options.match in ("number", "math", "judge") or options.grader
    if loaded.number_hint and not reads_solutions:
        warn(loaded.number_hint)
    return Data(
        loaded.name,
        loaded.table,
        loaded.digest,
        loaded.columns,
        loaded.extra_columns,
        loaded.single_token,
        source_columns=loaded.source_columns,
    )
