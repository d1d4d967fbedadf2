"""The poster's hypothesis: whether wrong answers take more layers to settle than correct ones."""

from collections.abc import Iterator
from typing import Literal

from reslens.storage.run_summary import Settling, Verdict
from reslens.tasks.analysis.feature_gain import Terms, outcome_of
from reslens.tasks.classify.units import Units
from reslens.tasks.signals.traces import Traces
from reslens.tasks.stats.arrays import Floats
from reslens.tasks.stats.bootstrap import Bootstrap, bootstrap_of
from reslens.tasks.stats.estimates import Estimate, interval_text


def settling_of(answers: Units, depth: Floats, verdict: Verdict) -> Settling | None:
    """From each answer's depth, and what that adds to the control. It takes both classes."""
    labelled, traces = answers.labelled, answers.traces
    wrong, depth = answers.wrong[labelled], depth[labelled]
    bootstrap = bootstrap_of(wrong, answers.groups[labelled])
    if bootstrap is None:
        return None
    of_correct, of_wrong = float(depth[~wrong].mean()), float(depth[wrong].mean())
    resampled = bootstrap.means(depth, wrong) - bootstrap.means(depth, ~wrong)
    delay = bootstrap.estimate(of_wrong - of_correct, resampled)
    sentences = [
        f"{_describe_delay(delay)}.",
        _describe_depths(of_wrong, of_correct, traces),
        *_caveats(traces, bootstrap),
        _describe_gain(verdict, Terms.of(answers.fitted)),
    ]
    return Settling(
        correct=of_correct,
        wrong=of_wrong,
        difference=delay.value,
        low=delay.low,
        high=delay.high,
        direction=_direction(delay),
        layers=traces.layers_read,
        text=" ".join(sentences),
        verdict=verdict,
    )


def _direction(delay: Estimate) -> Literal["later", "earlier"] | None:
    """Judged as printed, so that the words never claim what the digits do not show."""
    if delay.low is not None and round(delay.low, 2) > 0:
        return "later"
    return "earlier" if delay.high is not None and round(delay.high, 2) < 0 else None


def _describe_delay(delay: Estimate) -> str:
    (value, low, high), direction = delay, _direction(delay)
    if low is None or high is None:
        return f"The settling depth of wrong answers less that of correct ones is {value:+z.2f}"
    if direction is None:
        return (
            "No evidence that wrong answers settle later or earlier than correct ones: the "
            f"difference is {value:+z.2f} layers (95% interval {interval_text(low, high, '+', 2)})"
        )
    if direction == "earlier":
        value, low, high = -value, -high, -low
    return (
        f"Wrong answers settle {value:.2f} layers {direction} than correct ones "
        f"(95% interval {interval_text(low, high, places=2)})"
    )


def _describe_depths(of_wrong: float, of_correct: float, traces: Traces) -> str:
    """A given or sampled token need not end on top, and the mean is then no layer."""
    if (traces.at_final_layer("rank") > 1).any():
        return (
            f"Their mean depth is {of_wrong:.2f}, and that of correct ones {of_correct:.2f}, where "
            f"a token that is not on top after all {traces.n_layers} layers counts as "
            f"{traces.n_layers + 1}."
        )
    return (
        f"On average they settle at layer {of_wrong:.2f} of {traces.n_layers}, and correct ones at "
        f"{of_correct:.2f}."
    )


def _caveats(traces: Traces, bootstrap: Bootstrap) -> Iterator[str]:
    if note := bootstrap.note():
        yield note
    if len(traces.layers_read) <= traces.n_layers:
        yield f"Only layers {', '.join(map(str, traces.layers_read))} were read."


def _describe_gain(verdict: Verdict, terms: Terms) -> str:
    """Where there is no gain to give, or one was withheld, the verdict's own words say why."""
    gain, low, high = verdict.gain, verdict.gain_low, verdict.gain_high
    if gain is None or low is None or high is None or outcome_of(low, high) != verdict.outcome:
        return verdict.text
    claim = "The depth tells something"
    if verdict.outcome != "gain":
        claim = "There is no evidence that the depth tells anything"
    return (
        f"{claim} beyond {terms.control}: it adds {gain:+z.3f} to their AUC "
        f"(95% interval {interval_text(low, high, '+')})."
    )
