"""See when a language model is unsure, by reading its prediction after every layer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from reslens.core.errors import InputError, ReslensError, refuse_windows

if TYPE_CHECKING:
    from reslens.api import calibrate, diff, evaluate, grade, run, sql, states
    from reslens.lens import Generation, Lens
    from reslens.tasks.detector.detector import Detector
    from reslens.tasks.signals.hidden_states import States
    from reslens.workflows.job.run_result import RunResult
    from reslens.workflows.run.fit_lens import fit_lens
    from reslens.workflows.service.verifier import Verifier

__all__ = [
    "Detector",
    "Generation",
    "InputError",
    "Lens",
    "ReslensError",
    "RunResult",
    "States",
    "Verifier",
    "calibrate",
    "diff",
    "evaluate",
    "fit_lens",
    "grade",
    "run",
    "sql",
    "states",
]

# Imported on first use, so that `reslens sql` does not wait for torch or Ray.
_HOMES = {
    "Detector": "reslens.tasks.detector.detector",
    "Generation": "reslens.lens",
    "Lens": "reslens.lens",
    "RunResult": "reslens.workflows.job.run_result",
    "States": "reslens.tasks.signals.hidden_states",
    "Verifier": "reslens.workflows.service.verifier",
    "calibrate": "reslens.api",
    "diff": "reslens.api",
    "evaluate": "reslens.api",
    "fit_lens": "reslens.workflows.run.fit_lens",
    "grade": "reslens.api",
    "run": "reslens.api",
    "sql": "reslens.api",
    "states": "reslens.api",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version("reslens")
    if name not in _HOMES:
        raise AttributeError(f"module 'reslens' has no attribute {name!r}")
    refuse_windows()
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
