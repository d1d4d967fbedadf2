"""LoRA adapters.

They stay beside the weights: merging would round a small one away in half precision, cannot be
done to quantised weights, and would change embeddings that are tied to the head.
"""

import hashlib
import warnings
from typing import Any

from reslens.tasks.models.blocks import UnsupportedModelError
from reslens.tasks.models.model_files import ModelFiles

_SCALING_SETTINGS = ("lora_alpha", "alpha_pattern", "use_rslora")
# The other ways to initialise an adapter, such as PiSSA, change the base's weights on loading.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def add_adapter(model: Any, files: ModelFiles, is_offloaded: bool) -> Any:
    from peft import PeftConfig, PeftModel

    source: dict[str, Any] = {"revision": files.commit}
    config: Any = PeftConfig.from_pretrained(files.location, **source)
    if is_offloaded and config.init_lora_weights not in _PLAIN_STARTS:
        raise UnsupportedModelError(
            f"a {config.init_lora_weights} adapter changes its base's weights, which "
            "--weight-memory leaves on disk; merge it first"
        )
    adapted = PeftModel(model, config)
    renamed_keys = getattr(model, "_checkpoint_conversion_mapping", None)  # as peft passes them
    with warnings.catch_warnings(action="ignore"):  # of the keys, which are an error here
        report = adapted.load_adapter(
            files.location, "default", torch_device="cpu", key_mapping=renamed_keys, **source
        )
    if unfit_keys := [*report.unexpected_keys, *report.missing_keys]:
        raise UnsupportedModelError(f"the adapter does not fit its base model, at {unfit_keys[0]}")
    return adapted


def adapted_modules(files: ModelFiles) -> set[str]:
    """The names of the modules that an adapter changes, in the model that it was trained on."""
    from peft import load_peft_weights

    source: dict[str, Any] = {"revision": files.commit}
    keys = load_peft_weights(files.location, device="cpu", **source)
    return {key.removeprefix("base_model.model.").partition(".lora_")[0] for key in keys}


def files_of(model: Any) -> ModelFiles:
    """What stands for the files of a model that a program has loaded, with its active adapters."""
    name = model.name_or_path or type(model).__name__
    revision = getattr(model.config, "_commit_hash", None) or ""
    if getattr(model, "peft_config", None):
        revision = f"{_hash_active_adapters(model)}+{revision}"
    return ModelFiles(name, name, revision, is_folder=False)


def _hash_active_adapters(model: Any) -> str:
    active = model.active_adapters  # a method, where transformers holds the adapter itself
    adapters = set(active() if callable(active) else active)
    digest = hashlib.sha256()
    for adapter in sorted(adapters):
        config = model.peft_config[adapter]
        scaling = [getattr(config, setting, None) for setting in _SCALING_SETTINGS]
        digest.update(repr(scaling).encode())
    for key, weights in model.named_parameters():
        if adapters.intersection(key.split(".")):
            digest.update(key.encode() + weights.detach().float().cpu().numpy().tobytes())
    return digest.hexdigest()
