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
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from reslens.core.errors import ReslensError, first_line
from reslens.core.options import DTYPES, Options
from reslens.core.terminal import note, say
from reslens.tasks.lens import throughput
from reslens.tasks.lens.engine import Engine
from reslens.tasks.lens.path_check import PathDeviation, compare_paths
from reslens.tasks.models import loading
from reslens.tasks.models.blocks import Stack, find_blocks
from reslens.tasks.models.devices import pick_device
from reslens.tasks.models.local_model import load_here
from reslens.tasks.models.model_files import ModelFiles, locate_model
from reslens.tasks.models.rounding import EXACT, tolerance

Tell = Callable[[str], None]

_SMALL = {
    "vocab_size": 1500,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
}
_ROTARY = {"intermediate_size": 128, "num_key_value_heads": 1, "head_dim": 64}
# Learnt and rotary positions, shared keys, experts, and a head with a soft cap and (below) a bias.
_FAMILIES: dict[str, dict[str, Any]] = {
    "gpt2": {},
    "mixtral": _ROTARY | {"num_local_experts": 4},
    "gemma3_text": _ROTARY | {"final_logit_softcapping": 5.0},
}
_GPT2_XL = {"n_layer": 48, "n_embd": 1600, "n_head": 25}


@dataclass(frozen=True)
class ModelCheck:
    model: str
    dtype: str
    right: bool
    paths: list[PathDeviation] = field(default_factory=list)
    kernel: str | None = None  # what the fused kernel's trial found
    failure: str | None = None  # the error that ended the check

    def as_json(self) -> dict[str, Any]:
        paths = {}
        for deviation in self.paths:
            error = deviation.error if math.isfinite(deviation.error) else None
            paths[deviation.path] = {"error": error, "limit": deviation.limit}
        return asdict(self) | {"paths": paths}


@dataclass(frozen=True)
class DeviceSpeed:
    model: str
    dtype: str
    prompts_per_second: float
    flops_per_second: float
    matrix_rate: float
    share: float  # of `matrix_rate` that the lens reaches
    kernel: str


@dataclass(frozen=True)
class MachineCheck:
    machine: dict[str, str]
    models: list[ModelCheck]
    speed: DeviceSpeed | None  # measured only where the numbers are right

    @property
    def right(self) -> bool:
        return all(model.right for model in self.models)

    def as_json(self) -> dict[str, Any]:
        return {
            "machine": self.machine,
            "models": [model.as_json() for model in self.models],
            "right": self.right,
            "speed": asdict(self.speed) if self.speed else None,
        }


def check_machine(files: ModelFiles | None, options: Options, tell: Tell) -> MachineCheck:
    """The findings, which `tell` also gets line by line. Without `files`, on random models."""
    device = torch.device(pick_device(options.device))
    machine = _describe(device)
    for name, value in machine.items():
        tell(f"{name:<13} {value}")
    tell("\nerror/limit: of a path, as a share of the vectors' length; of the lens, in nats")

    if files:
        models, speed = _check_given_model(files, options, tell)
    else:
        models, speed = _check_random_models(device, options.dtype, tell)
    result = MachineCheck(machine, models, speed)
    if result.right:
        tell("\nright on every path")
    else:
        tell("\nWRONG: do not trust those numbers here. Put this whole output into a bug report.")
    return result


def _check_given_model(
    files: ModelFiles, options: Options, tell: Tell
) -> tuple[list[ModelCheck], DeviceSpeed | None]:
    model = load_here(files, options)
    dtype = str(model.dtype).removeprefix("torch.")
    with loading.naming(files.name), torch.inference_mode():
        engine = Engine(model)
    check = _check_paths(files.name, dtype, lambda: (engine, None), tell)
    if not check.right:
        return [check], None
    config = loading.load_config(files)
    unquantised = loading.empty_model(files, config)  # whose weights can be counted
    return [check], _measure_speed(files.name, engine, unquantised, tell)


def _check_random_models(
    device: torch.device, dtype: str | None, tell: Tell
) -> tuple[list[ModelCheck], DeviceSpeed | None]:
    checks = []
    for checked_dtype in [dtype] if dtype else DTYPES:
        for family in _FAMILIES:
            build = partial(_small_model, family, checked_dtype, device)
            checks.append(_check_paths(family, checked_dtype, build, tell))
    if not all(check.right for check in checks):
        return checks, None
    name, model = _random_gpt2(device, dtype or _fastest_dtype(device))
    with torch.inference_mode():
        engine = Engine(model)
    return checks, _measure_speed(name, engine, model, tell)


def _describe(device: torch.device) -> dict[str, str]:
    machine = {"system": platform.platform(), "python": platform.python_version()}
    for package in ("reslens", "torch", "transformers", "triton"):
        with suppress(PackageNotFoundError):
            machine[package] = version(package)
    machine["torch"] = str(torch.__version__)  # with its build, which the package's version omits
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        free, total = torch.cuda.mem_get_info(device)
        machine["device"] = (
            f"{card.name}, sm_{card.major}{card.minor}, CUDA {torch.version.cuda}, "
            f"{free / 1e9:.1f} of {total / 1e9:.1f} GB free, {torch.cuda.device_count()} visible"
        )
    else:
        n_threads = torch.get_num_threads()
        threads = "1 thread" if n_threads == 1 else f"{n_threads} threads"
        machine["device"] = f"CPU with {torch.backends.cpu.get_cpu_capability()}, {threads}"
    is_exact = tolerance(torch.float32, device) == EXACT
    machine["float32"] = "exact products" if is_exact else "rounded products, as in TF32"
    return machine


def _small_model(family: str, dtype: str, device: torch.device) -> tuple[Engine, Stack]:
    """On `device`, and its copy in float32 on the CPU. Large weights make a fault show."""
    torch.manual_seed(0)
    settings = _SMALL | _FAMILIES[family]
    config = AutoConfig.for_model(family, initializer_range=0.07, **settings)
    model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()
    if "final_logit_softcapping" in settings:
        model.lm_head.bias = torch.nn.Parameter(torch.randn(config.vocab_size).to(model.dtype))
    reference = Stack(copy.deepcopy(model).float())
    return Engine(model.to(device)), reference


def _fastest_dtype(device: torch.device) -> str:
    if device.type != "cuda":
        return "float32"
    return "bfloat16" if torch.cuda.get_device_capability(device) >= (8, 0) else "float16"


def _random_gpt2(device: torch.device, dtype: str) -> tuple[str, Any]:
    """Its name and the model: XL on a GPU with room for it."""
    if device.type == "cuda" and torch.cuda.mem_get_info(device)[0] > 4e9 * DTYPES[dtype]:
        name, config = "the shape of GPT-2 XL", AutoConfig.for_model("gpt2", **_GPT2_XL)
    else:
        name, config = "the shape of GPT-2", AutoConfig.for_model("gpt2")
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    return name, loading.fuse_activations(model.eval())


@torch.inference_mode()
def _check_paths(
    name: str, dtype: str, build: Callable[[], tuple[Engine, Stack | None]], tell: Tell
) -> ModelCheck:
    """`build` gives the engine, and the reference that `compare_paths` takes."""
    try:
        engine, reference = build()
        paths = list(compare_paths(engine, reference))
    except Exception as error:  # whatever the device raises is a finding, and the rest goes on
        tell(f"{name} in {dtype}: FAILS: {first_line(error)}")
        return ModelCheck(name, dtype, right=False, failure=first_line(error))
    wrong_paths = [deviation.path for deviation in paths if not deviation.is_within_limit]
    if engine.trial.agreed is False and "fused" not in wrong_paths:
        wrong_paths.append("fused")
    verdict = f"WRONG in {', '.join(wrong_paths)}" if wrong_paths else "right"
    tell(f"{name} in {dtype}: {verdict}")
    tell("".join(f"  {path.path} {path.error:.0e}/{path.limit:.0e}" for path in paths))
    return ModelCheck(name, dtype, not wrong_paths, paths, kernel=engine.trial.finding)


@torch.inference_mode()
def _measure_speed(name: str, engine: Engine, counted_model: Any, tell: Tell) -> DeviceSpeed:
    dtype = str(engine.stack.dtype).removeprefix("torch.")
    matrix_rate = throughput.matrix_rate(engine.readout.weight.device, engine.stack.dtype)
    block_weights = throughput.weights_met(find_blocks(counted_model), counted_model.config)
    rate = throughput.lens_rate(engine, block_weights)
    prompts, flops = rate.prompts_per_second, rate.flops_per_second
    share = flops / matrix_rate
    kernel = f"{'used' if engine.trial.use else 'not used'}: {engine.trial.finding}"
    tell(f"\n{name} in {dtype}, every layer of short prompts, {' and '.join(sorted(engine.paths))}")
    tell(f"  {prompts:,.1f} prompts a second, at {flops / 1e9:,.0f} GFLOP/s")
    tell(f"  {share:.0%} of the device's matrix rate, {matrix_rate / 1e9:,.0f} GFLOP/s")
    tell(f"  the fused kernel is {kernel}")
    return DeviceSpeed(name, dtype, prompts, flops, matrix_rate, share, kernel)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hub id or a folder; needs all that reslens installs")
    parser.add_argument("--device")
    parser.add_argument("--dtype", choices=DTYPES)
    arguments = parser.parse_args()
    options = Options(device=arguments.device, dtype=arguments.dtype)
    try:
        files = locate_model(arguments.model) if arguments.model else None
        return 0 if check_machine(files, options, say).right else 1
    except ReslensError as error:
        note(f"error: {error}")
        return error.exit_code


if __name__ == "__main__":
    sys.exit(main())
