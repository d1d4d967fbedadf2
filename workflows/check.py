"""Is this machine's device right, and how fast is it? It needs no network, Ray or DuckDB.

`python -m reslens.workflows.check` needs only torch, transformers, numpy and pyarrow.
"""

import argparse
import copy
import math
import platform
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from reslens.core.errors import ReslensError, first_line
from reslens.core.options import DTYPES
from reslens.core.terminal import note, say
from reslens.tasks.lens import proof
from reslens.tasks.lens.engine import Engine
from reslens.tasks.models import loading
from reslens.tasks.models.blocks import Stack, find_blocks
from reslens.tasks.models.devices import pick_device
from reslens.tasks.models.facts import checkpoint_dtype
from reslens.tasks.models.model_files import ModelFiles, locate_model
from reslens.tasks.models.rounding import EXACT, tolerance

_SMALL = {"vocab_size": 1500, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
_SMALL |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
_ROTARY = {"intermediate_size": 128, "num_key_value_heads": 1, "head_dim": 64}
# Learnt and rotary positions, shared keys, experts, and a head with a soft cap and (below) a bias.
_FAMILIES: dict[str, dict[str, Any]] = {
    "gpt2": {},
    "mixtral": _ROTARY | {"num_local_experts": 4},
    "gemma3_text": _ROTARY | {"final_logit_softcapping": 5.0},
}
_GPT2_XL = {"n_layer": 48, "n_embd": 1600, "n_head": 25}


def check_machine(
    files: ModelFiles | None, device: str | None, dtype: str | None, tell: Callable[[str], None]
) -> dict[str, Any]:
    """The findings, which `tell` also gets line by line. Without `files`, on random models."""
    device = pick_device(device)
    first = torch.device("cuda" if device == "sequential" else device)
    machine = _describe(first)
    for name, value in machine.items():
        tell(f"{name:<13} {value}")
    tell("\nerror/limit: of a path, as a share of the vectors' length; of the lens, in nats")

    if files:
        config = loading.load_config(files)
        dtype = dtype or ("float32" if device == "cpu" else checkpoint_dtype(config))
        model = loading.load_model(files, dtype, device)
        with loading.naming(files.name), torch.inference_mode():
            engine = Engine(model)
        name, shape = files.name, loading.empty_model(files, config)
        models = [_compare(name, dtype, lambda: (engine, None), tell)]
    else:
        models = [
            _compare(family, each, lambda f=family, d=each: _small(f, d, first), tell)  # type: ignore[misc]
            for each in ([dtype] if dtype else DTYPES)
            for family in _FAMILIES
        ]
    found = {"machine": machine, "models": models, "right": all(m["right"] for m in models)}
    if not found["right"]:
        tell("\nWRONG: do not trust those numbers here. Put this whole output into a bug report.")
        return found | {"speed": None}

    if not files:
        name, shape = _gpt2_shape(first, dtype)
        with torch.inference_mode():
            engine = Engine(shape)
    speed = _measure(name, engine, proof.weights_met(find_blocks(shape), shape.config), tell)
    tell("\nright on every path")
    return found | {"speed": speed}


def _describe(device: torch.device) -> dict[str, str]:
    found = {"system": platform.platform(), "python": platform.python_version()}
    for package in ("reslens", "torch", "transformers", "triton"):
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    if device.type == "cuda":
        card, (free, total) = (
            torch.cuda.get_device_properties(device),
            torch.cuda.mem_get_info(device),
        )
        found["device"] = (
            f"{card.name}, sm_{card.major}{card.minor}, CUDA {torch.version.cuda}, "
            f"{free / 1e9:.1f} of {total / 1e9:.1f} GB free, {torch.cuda.device_count()} visible"
        )
    else:
        vectors, threads = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
        found["device"] = f"CPU with {vectors}, {threads} thread{'s' * (threads > 1)}"
    exact = tolerance(torch.float32, device) == EXACT
    return found | {"float32": "exact products" if exact else "rounded products, as in TF32"}


def _small(family: str, dtype: str, device: torch.device) -> tuple[Engine, Stack]:
    """Its weights are large, so that a fault shows, and the same in both copies."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, initializer_range=0.07, **_SMALL | _FAMILIES[family])
    model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()
    if "final_logit_softcapping" in _FAMILIES[family]:
        model.lm_head.bias = torch.nn.Parameter(torch.randn(config.vocab_size).to(model.dtype))
    reference = Stack(copy.deepcopy(model).float())
    return Engine(model.to(device)), reference


def _gpt2_shape(device: torch.device, dtype: str | None) -> tuple[str, Any]:
    on_gpu = device.type == "cuda"
    if not dtype:
        recent = on_gpu and torch.cuda.get_device_capability(device) >= (8, 0)
        dtype = "bfloat16" if recent else "float16" if on_gpu else "float32"
    large = on_gpu and torch.cuda.mem_get_info(device)[0] > 4e9 * DTYPES[dtype]
    config = AutoConfig.for_model("gpt2", **_GPT2_XL if large else {})
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    return f"the shape of GPT-2{' XL' * large}", loading.fuse_activations(model.eval())


@torch.inference_mode()
def _compare(
    name: str,
    dtype: str,
    make: Callable[[], tuple[Engine, Stack | None]],
    tell: Callable[[str], None],
) -> dict[str, Any]:
    found: dict[str, Any] = {"model": name, "dtype": dtype, "paths": {}, "failure": None}
    try:
        engine, reference = make()
        paths = list(proof.compare_paths(engine, reference))
    except Exception as raised:  # whatever the device raises is a finding, and the rest goes on
        tell(f"{name} in {dtype}: FAILS: {(failure := first_line(raised))}")
        return found | {"right": False, "failure": failure}
    wrong = [path for path, error, limit in paths if not error <= limit]
    wrong += ["fused"] * (engine.trial.agreed is False and "fused" not in wrong)
    tell(f"{name} in {dtype}: " + (f"WRONG in {', '.join(wrong)}" if wrong else "right"))
    tell("  " + "  ".join(f"{path} {error:.0e}/{limit:.0e}" for path, error, limit in paths))
    for path, error, limit in paths:
        found["paths"][path] = {"error": error if math.isfinite(error) else None, "limit": limit}
    return found | {"right": not wrong, "kernel": engine.trial.finding}


@torch.inference_mode()
def _measure(
    name: str, engine: Engine, weights: int, tell: Callable[[str], None]
) -> dict[str, Any]:
    dtype = str(engine.stack.dtype).removeprefix("torch.")
    peak = proof.matrix_rate(engine.readout.weight.device, engine.stack.dtype)
    prompts, flops = proof.lens_rate(engine, weights)
    kernel = f"{'used' if engine.trial.use else 'not used'}: {engine.trial.finding}"
    tell(f"\n{name} in {dtype}, every layer of short prompts, {' and '.join(sorted(engine.paths))}")
    tell(f"  {prompts:,.1f} prompts a second, at {flops / 1e9:,.0f} GFLOP/s")
    tell(f"  {flops / peak:.0%} of the device's matrix rate, {peak / 1e9:,.0f} GFLOP/s")
    tell(f"  the fused kernel is {kernel}")
    rates = {"prompts_per_second": prompts, "flops_per_second": flops, "matrix_rate": peak}
    return {"model": name, "dtype": dtype, **rates, "share": flops / peak, "kernel": kernel}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hub id or a folder; needs all that reslens installs")
    parser.add_argument("--device")
    parser.add_argument("--dtype", choices=DTYPES)
    asked = parser.parse_args()
    try:
        files = locate_model(asked.model) if asked.model else None
        return 0 if check_machine(files, asked.device, asked.dtype, say)["right"] else 1
    except ReslensError as error:
        note(f"error: {error}")
        return error.exit_code


if __name__ == "__main__":
    sys.exit(main())
