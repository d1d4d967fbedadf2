"""What a detector needs of a run, and in words how its use differs from what it was fitted to."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from reslens.core.errors import InputError
from reslens.core.options import DECLARED, flag
from reslens.tasks.detector.scorer import NEEDS_STATES
from reslens.tasks.sentences.claims import NoClaimProbe

# By set of features, the settings of the pass that gives it.
SETTINGS_OF_PASSES = {
    "probe": ("probe", "probe_layers", "probe_at"),
    "samples": ("samples", "sample_temperature"),
    "p_true": ("p_true",),
    "entailment": ("entailment_model", "entailment_model_name", "entailment_from"),
}
_PROMPTING = ("dtype", "template", "chat", "bos", "verbatim", "system")
_REPLYING = ("match", "extract", "max_new_tokens", "thinking")
_PASSES = (*SETTINGS_OF_PASSES["probe"], *SETTINGS_OF_PASSES["samples"], "p_true")
_FOLDER_HASH_LENGTH = 64  # the revision of a model's folder; a hub's commit is shorter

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


def settings_in_use(settings: Mapping[str, Any], reads: Collection[str]) -> dict[str, Any]:
    """A run's settings, less the work that a detector which `reads` these sets has no use for."""
    unused = {
        name for pass_, names in SETTINGS_OF_PASSES.items() if pass_ not in reads for name in names
    }
    # An entailment model also tells which samples mean the same, and which sentences claim nothing.
    if "samples" in reads or ("without_context" in reads and _probes_for_claims(settings)):
        unused -= set(SETTINGS_OF_PASSES["entailment"])
    in_use = {name: value for name, value in settings.items() if name not in unused}
    return in_use if "trajectory" in reads else in_use | {"lens_layers": "final"}


def sentence_rule_of(settings: Mapping[str, Any]) -> int:
    """The version of the rule under which a run with these settings made its sentences."""
    versions = dict(rule.rsplit(" ", 1) for rule in settings.get("rules") or ())
    return int(versions.get("sentences", 1))


def options_of(settings: Mapping[str, Any], model_revision: str) -> dict[str, Any]:
    """The options of `run` that give these settings, where they differ from their defaults."""
    names = [*_PROMPTING, *_PASSES, "lens_layers"]
    writes_nothing = settings.get("method") == "given" and not settings.get("samples")
    if settings.get("method") == "reply" or ("max_new_tokens" in settings and not writes_nothing):
        names += _REPLYING
    options = {name: settings[name] for name in names if name in settings}
    if _is_commit(model_revision):
        options["revision"] = model_revision
    if settings.get("lens"):
        options["lens"] = settings.get("lens_name")
    if revision := settings.get("entailment_model"):
        name = str(settings.get("entailment_from") or settings.get("entailment_model_name"))
        repository, _, _ = name.partition("@")
        options["entailment_model"] = f"{repository}@{revision}" if _is_commit(revision) else name
    return {name: value for name, value in options.items() if value != DECLARED[name].default}


def check_passes(
    made_with: Mapping[str, Any], used_with: Mapping[str, Any], reads: Collection[str]
) -> None:
    """Refuse a run that would not store what the detector `reads`."""
    if "probe" in reads:
        if not used_with.get("probe"):
            raise InputError(NEEDS_STATES)
        if (place := made_with.get("probe_at", "last")) != used_with.get("probe_at", "last"):
            raise InputError(
                f"the detector reads the states of --probe-at {place!s:.20}; give that"
            )
    layers, layers_now = made_with.get("lens_layers"), used_with.get("lens_layers")
    if "trajectory" in reads and layers != layers_now:
        if layers is None:
            raise InputError(
                f"the detector reads every layer; leave out --lens-layers {layers_now}"
            )
        raise InputError(
            f"the detector reads the layers of `run --lens-layers {layers!s:.200}`; give that"
        )
    if "samples" in reads and not used_with.get("samples"):
        raise InputError(
            f"the detector reads samples; add --samples {made_with.get('samples')!s:.9}"
        )
    if "p_true" in reads and not used_with.get("p_true"):
        raise InputError("the detector reads p_true; add --p-true")
    entailment_model = made_with.get("entailment_model")
    if "entailment" in reads and used_with.get("entailment_model") != entailment_model:
        name = options_of(made_with, "").get("entailment_model")
        raise InputError(
            f"the detector reads non_entailment; give --entailment-model {name!s:.200}"
        )


def _probes_for_claims(settings: Mapping[str, Any]) -> bool:
    has_probe = settings.get("entailment_model") == NoClaimProbe.shipped().model_revision
    return has_probe and sentence_rule_of(settings) > 1


def _is_commit(revision: Any) -> bool:
    """An adapter's revision has its base's after a plus."""
    own, _, _ = str(revision).partition("+")
    return 0 < len(own) < _FOLDER_HASH_LENGTH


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
    if key == "method":
        return "the model's own answers" if value is None else f"method {_shortened(value)}"
    if key == "bos":
        return "a start token" if value else flag(key)
    if value is None or value is False:
        return f"no {flag(key)}"
    return flag(key) if value is True else f"{flag(key)} {_shortened(value)}"


def _shortened(value: Any, limit: int = 60) -> str:
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."
