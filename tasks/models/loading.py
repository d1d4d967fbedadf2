"""Loading a model's configuration, tokenizer and weights, with errors that name the model."""

import copy
import os
import platform
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)

from reslens.core.errors import InputError, ReslensError, first_line, rate_limit
from reslens.core.options import DTYPES
from reslens.tasks.models.adapters import adapted_modules, add_adapter
from reslens.tasks.models.blocks import UnsupportedModelError, refuse_other_kinds
from reslens.tasks.models.devices import default_device_aside
from reslens.tasks.models.model_files import ModelFiles


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Say which model was refused."""
    try:
        yield
    except UnsupportedModelError as error:
        raise InputError(f"cannot use {name}: {error}") from error


@contextmanager
def pretrained(files: ModelFiles, what: str) -> Iterator[dict[str, Any]]:
    """Yields the arguments of `from_pretrained`, and keeps transformers quiet meanwhile."""
    if files.is_folder and not Path(files.location).is_dir():
        raise ReslensError(
            f"the model folder {files.location} does not exist on {platform.node()}: "
            "put it at that path on every node, or use a hub id"
        )
    # Or else a repository with .bin weights gets a pull request that converts them.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    showed_bars = logging.is_progress_bar_enabled()
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        logging.set_verbosity_error()
        logging.disable_progress_bar()
    try:
        with naming(files.name):
            yield {
                "pretrained_model_name_or_path": files.location,
                "revision": files.commit,
                "trust_remote_code": files.trust_remote_code,
            }
    except ReslensError:
        raise
    except Exception as error:  # each file format and hub failure has its own exception
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{files.name} comes with its own code; read it, then pass --trust-remote-code"
            ) from error
        failure = ReslensError(f"cannot load {what} of {files.name}: {first_line(error)}")
        raise rate_limit(files.name, error) or failure from error
    finally:
        logging.set_verbosity(verbosity)
        if showed_bars:
            logging.enable_progress_bar()


def load_config(files: ModelFiles) -> Any:
    with pretrained(files.base or files, "the configuration") as source:
        config = AutoConfig.from_pretrained(**source)
        refuse_other_kinds(config)
        return config


def load_tokenizer(files: ModelFiles) -> Any:
    """An adapter's own, if it has one: training may have changed the chat template."""
    with pretrained(files, "the tokenizer"):
        if files.base and not files.find("tokenizer_config.json"):
            files = files.base
    # An adapter's folder has no configuration, from which a tokenizer may take its class.
    base_config = {"config": load_config(files)} if files.base else {}
    with pretrained(files, "the tokenizer") as source:
        tokenizer = AutoTokenizer.from_pretrained(**source, **base_config)
        # Without its files, a tokenizer loads all the same, with an empty vocabulary.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise UnsupportedModelError("it has no tokenizer; save one beside the weights")
        return tokenizer


def empty_model(files: ModelFiles, config: Any) -> Any:
    """The model's modules, with no memory behind them."""
    with pretrained(files, "the architecture"):
        return _without_weights(_model_class(files, config), files, config)


@default_device_aside()
def load_model(files: ModelFiles, dtype: str, device: str, weight_limit: int | None = None) -> Any:
    """`device` is one of torch's, or "auto" to spread the blocks evenly over all visible GPUs.

    `weight_limit` is from `ModelFacts.weight_limit`, and goes with one device.
    """
    config = load_config(files)
    with _base_alone(files) as base, pretrained(base, "the weights") as source:
        from_pretrained = partial(
            _model_class(files, config).from_pretrained,
            **source,
            config=config,
            dtype=getattr(torch, dtype),
            output_loading_info=True,
        )
        if weight_limit is None:
            model, report = from_pretrained(device_map=None if device == "cpu" else device)
        else:
            from reslens.tasks.models.offloading import load_offloaded, offloading_map

            empty = empty_model(files, copy.deepcopy(config))
            device_map = offloading_map(empty, device, weight_limit // DTYPES[dtype])
            model, report = load_offloaded(from_pretrained, device_map, device)
        if missing := sorted(report["missing_keys"]):  # transformers fills them at random
            raise UnsupportedModelError(f"its checkpoint lacks weights, such as {missing[0]}")
    if files.base:
        with pretrained(files, "the adapter"):
            model = add_adapter(model, files, is_offloaded=weight_limit is not None)
    return fuse_activations(model.eval())


def _model_class(files: ModelFiles, config: Any) -> Any:
    if "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {}):
        return AutoModelForCausalLM  # by the model's own code
    classes: list[Any] = []
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        classes.append(AutoModelForCausalLM)
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        classes.append(AutoModelForImageTextToText)  # given no image, only its text decoder runs
    if not classes:
        raise UnsupportedModelError(f"{config.model_type} is not a causal language model")
    if files.base is None or len(classes) == 1:
        return classes[0]

    # The two classes name their modules differently, and an adapter fits the one it was trained on.
    adapted = adapted_modules(files)

    def modules_matched(model_class: Any) -> int:
        model = _without_weights(model_class, files, copy.deepcopy(config))
        return sum(name in adapted for name, _ in model.named_modules())

    return max(classes, key=modules_matched)


def _without_weights(model_class: Any, files: ModelFiles, config: Any) -> Any:
    with torch.device("meta"):
        return model_class.from_config(config, trust_remote_code=files.trust_remote_code)


@contextmanager
def _base_alone(files: ModelFiles) -> Iterator[ModelFiles]:
    """transformers adds an adapter that it finds beside the weights, and then checks only that."""
    if not files.base or files.base.location != files.location:
        yield files.base or files
        return
    with tempfile.TemporaryDirectory() as links:
        for path in Path(files.location).glob("*"):
            if not path.name.startswith("adapter_"):
                Path(links, path.name).symlink_to(path)
        yield replace(files.base, location=links)


def fuse_activations(model: Any) -> Any:
    """transformers spells GPT-2's GELU in eight operations, which take a tenth of its time."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child).__name__ in ("NewGELUActivation", "FastGELUActivation"):
                setattr(module, name, torch.nn.GELU("tanh"))
    return model
