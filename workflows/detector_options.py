"""A detector knows how it is used: the model and the options that it brings."""

from dataclasses import replace

from reslens.core.option_parsing import parse_options
from reslens.core.options import RUN_OPTIONS, LensOption, ModelOptions, Options, Prompting, names_of
from reslens.tasks.detector.detector import Detector


def with_options_of(detector: Detector, given: Options, kind: str = "score") -> Options:
    """Those that the detector was fitted under, wherever the user has not chosen another."""
    fitted_under = detector.run_options()
    # An entailment model is only accepted beside a context, whose column is the user's to name.
    brought = parse_options(**fitted_under, context_column="context")
    names = RUN_OPTIONS if kind == "score" else names_of(ModelOptions, LensOption, Prompting)
    values = {name: getattr(brought, name) for name in fitted_under if name in names}
    if given.grader:  # it takes the place of a rule
        values.pop("match", None)
    return replace(given, **values | given.changed(*values))
