"""LoRA adapters. They stay beside the weights: merging would round a small one away in half
precision, cannot be done to quantised weights, and would change embeddings tied to the head."""

import hashlib
import warnings
from typing import Any

from reslens.tasks.models.blocks import UnsupportedModelError
from reslens.tasks.models.model_files import ModelFiles


def add_adapter(model: Any, files: ModelFiles) -> Any:
    from peft import PeftConfig, PeftModel

    source: dict[str, Any] = {"revision": files.commit}
    adapted = PeftModel(model, PeftConfig.from_pretrained(files.location, **source))
    renamed = getattr(model, "_checkpoint_conversion_mapping", None)
    with warnings.catch_warnings(action="ignore"):  # of the keys, which are an error here
        report = adapted.load_adapter(
            files.location, "default", torch_device="cpu", key_mapping=renamed, **source
        )
    if unfit := [*report.unexpected_keys, *report.missing_keys]:
        raise UnsupportedModelError(f"the adapter does not fit its base model, at {unfit[0]}")
    return adapted


def files_of(model: Any) -> ModelFiles:
    """What stands for the files of a model that a program has loaded, with its active adapters."""
    name = model.name_or_path or type(model).__name__
    revision = getattr(model.config, "_commit_hash", None) or ""
    if configs := getattr(model, "peft_config", None):
        active = model.active_adapters  # a method, where transformers holds the adapter itself
        names = set(active() if callable(active) else active)
        digest = hashlib.sha256()
        for adapter in sorted(names):
            scaling = ("lora_alpha", "alpha_pattern", "use_rslora")
            digest.update(repr([getattr(configs[adapter], s, None) for s in scaling]).encode())
        for key, weights in model.named_parameters():
            if names & set(key.split(".")):
                digest.update(key.encode() + weights.detach().float().cpu().numpy().tobytes())
        revision = f"{digest.hexdigest()}+{revision}"
    return ModelFiles(name, name, revision, False)
