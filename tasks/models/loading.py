"""Loading a model's configuration, tokenizer and weights, with errors that name the model."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from reslens.core.errors import InputError, ReslensError, first_line
from reslens.tasks.models.blocks import UnsupportedModelError, refuse_other_kinds
from reslens.tasks.models.model_files import ModelFiles


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Say which model was refused."""
    try:
        yield
    except UnsupportedModelError as error:
        raise InputError(f"cannot use {name}: {error}") from error


@contextmanager
def _loading(files: ModelFiles, what: str) -> Iterator[dict[str, Any]]:
    """Yields the arguments of `from_pretrained`, and keeps transformers quiet meanwhile."""
    if files.is_folder and not Path(files.location).is_dir():
        raise ReslensError(
            f"the model folder {files.location} does not exist on {os.uname().nodename}: "
            "put it at that path on every node, or use a hub id"
        )
    logging = transformers.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        logging.set_verbosity_error()
        logging.disable_progress_bar()
    try:
        with naming(files.name):
            yield {
                "pretrained_model_name_or_path": files.location,
                "revision": None if files.is_folder else files.revision,
                "trust_remote_code": files.trust_remote_code,
            }
    except ReslensError:
        raise
    except Exception as error:  # each file format and hub failure has its own exception
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{files.name} comes with its own code; read it, then pass --trust-remote-code"
            ) from error
        raise ReslensError(f"cannot load {what} of {files.name}: {first_line(error)}") from error
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def load_config(files: ModelFiles) -> Any:
    with _loading(files, "the configuration") as source:
        config = AutoConfig.from_pretrained(**source)
        refuse_other_kinds(config)
        return config


def load_tokenizer(files: ModelFiles) -> Any:
    with _loading(files, "the tokenizer") as source:
        tokenizer = AutoTokenizer.from_pretrained(**source)
        # Without its files, a tokenizer loads all the same, with an empty vocabulary.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise UnsupportedModelError("it has no tokenizer; save one beside the weights")
        return tokenizer


def empty_model(files: ModelFiles, config: Any) -> Any:
    """The model's modules, with no memory behind them."""
    with _loading(files, "the architecture"), torch.device("meta"):
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and (
            "AutoModelForCausalLM" not in (getattr(config, "auto_map", None) or {})
        ):
            raise UnsupportedModelError(f"{config.model_type} is not a causal language model")
        return AutoModelForCausalLM.from_config(config, trust_remote_code=files.trust_remote_code)


def load_model(files: ModelFiles, dtype: str, device: str) -> Any:
    """`device` is one of torch's, or "auto" to spread the blocks over all visible GPUs."""
    config = load_config(files)
    with _loading(files, "the weights") as source:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            **source,
            config=config,
            dtype=getattr(torch, dtype),
            device_map=None if device == "cpu" else device,
            output_loading_info=True,
        )
        model, report = loaded
        if missing := sorted(report["missing_keys"]):  # transformers fills them at random
            raise UnsupportedModelError(f"its checkpoint lacks weights, such as {missing[0]}")
    return fuse_activations(model.eval())


def fuse_activations(model: Any) -> Any:
    """transformers spells GPT-2's GELU in eight operations, which take a tenth of its time."""
    for module in list(model.modules()):
        for name, child in module.named_children():
            if type(child).__name__ in ("NewGELUActivation", "FastGELUActivation"):
                setattr(module, name, torch.nn.GELU("tanh"))
    return model
