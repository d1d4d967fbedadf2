"""In words, how a detector's use differs from the run that it was fitted to."""

from collections.abc import Mapping, Sequence
from typing import Any

# The settings that change what the layers look like, or what counts as wrong.
_ALWAYS_RECORDED = ("template", "chat", "bos", "dtype", "match", "single_token")
_RECORDED_UNLESS_DEFAULT = (
    "method",
    "system",
    "shots",
    "thinking",
    "extract",
    "choice_score",
    "server_model",
    "judge_model",
)


def warnings_about_settings(
    made_with: Mapping[str, Any], used_with: Mapping[str, Any]
) -> list[str]:
    # A generation has no grading to compare.
    in_both = [key for key in _ALWAYS_RECORDED if key in made_with and key in used_with]
    warnings = []
    for key in (*in_both, *_RECORDED_UNLESS_DEFAULT):
        then, now = made_with.get(key), used_with.get(key)
        if then != now:
            warnings.append(
                f"the detector was made with {_describe_setting(key, then)} and is used with "
                f"{_describe_setting(key, now)}, so its probabilities and threshold may not hold"
            )
    if used_with.get("temperature") or used_with.get("text"):
        warnings.append("the detector's probabilities may not hold for sampled or given text")
    return warnings


def settings_that_differ(of_runs: Sequence[Mapping[str, Any]]) -> list[str]:
    first, *others = of_runs
    keys = (*_ALWAYS_RECORDED, *_RECORDED_UNLESS_DEFAULT)
    return [key for key in keys if any(other.get(key) != first.get(key) for other in others)]


def describe_model(model: str, revision: str, n_layers: int) -> str:
    facts = f"{n_layers} layers"
    if revision:
        facts = f"revision {revision[:12]}, {facts}"
    return f"{_shortened(model, 200)} ({facts})"


def describe_lens(digest: Any) -> str:
    return f"the fitted lens {_shortened(digest, 14)}" if digest else "the plain logit lens"


def _describe_setting(key: str, value: Any) -> str:
    if value is None:
        return "the model's own answers" if key == "method" else f"no {key}"
    return f"{key} {_shortened(value)}"


def _shortened(value: Any, limit: int = 60) -> str:
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."
