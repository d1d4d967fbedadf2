"""A fitted lens on disk: ours, a tuned-lens folder or a Jacobian lens. Ours needs no torch."""

import hashlib
import json
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from reslens.core.errors import InputError, ReslensError, first_line
from reslens.core.files import LENS_MARK, is_lens_file, replacing
from reslens.tasks.models.model_files import ModelFiles

Floats = NDArray[np.float32]
_FORMAT = 1
_KINDS = "a file from `reslens fit-lens`, a tuned-lens folder or a Jacobian lens's .pt file"


class AffineMap(NamedTuple):
    weight: Floats  # (output, width)
    bias: Floats  # (output,)


Maps = dict[int, AffineMap]  # by layer


@dataclass(frozen=True, eq=False)
class LensFile:
    """An affine map for some layers. It holds their numbers, so a replica needs no file."""

    name: str
    maps: Maps = field(repr=False)
    # Ours go from a normalised state to the head's input, and carry a few of that head's weights
    # to know it by. The others' go from a state to a state, which the model's own norm then reads.
    head_sample: Floats | None = field(default=None, repr=False)

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(b"state" if self.head_sample is None else b"head")
        for layer, arrays in sorted(self.maps.items()):
            digest.update(f"{layer}:".encode())
            for array in arrays:
                digest.update(np.ascontiguousarray(array).data)
        return digest.hexdigest()[:12]

    @property
    def parameters(self) -> int:
        return sum(weight.size + bias.size for weight, bias in self.maps.values())

    def check_width(self, width: int) -> None:
        lens_width = next(iter(self.maps.values())).weight.shape[1]
        if lens_width != width:
            how = f"its width is {lens_width:,}, and this model's {width:,}"
            raise another_model(self.name, how)


def another_model(name: str, how: str) -> InputError:
    return InputError(f"the lens {name} is for another model: {how}")


def locate_lens(
    path: str | os.PathLike[str], model: ModelFiles, n_layers: int, width: int | None = None
) -> LensFile:
    """Read a lens, and refuse it if what is known without weights shows another model."""
    location = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib raises for an unknown "~name")
    if not os.fspath(path) or not location.exists():
        raise InputError(f"no such lens: {path}; --lens takes {_KINDS}")
    name = Path(os.path.abspath(location)).name  # noqa: PTH100 (a link keeps its own name)
    try:
        if location.is_dir():
            lens = LensFile(name, _tuned_maps(name, location, model, n_layers))
        elif is_lens_file(location):
            lens = _our_lens(name, location, model, n_layers)
        else:
            lens = LensFile(name, _jacobian_maps(name, location, n_layers))
        _check_numbers(lens)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error
    except (ValueError, LookupError, TypeError, AttributeError, SafetensorError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"{path} is no usable lens: {cause}; --lens takes {_KINDS}") from error
    if width is not None:
        lens.check_width(width)
    return lens


def save_lens(path: Path, lens: LensFile, model: ModelFiles, fit: dict[str, Any]) -> None:
    """`fit` says how it came about, for whoever opens the file."""
    assert lens.head_sample is not None
    arrays = {"head_sample": lens.head_sample}
    for layer, (weight, bias) in lens.maps.items():
        arrays[f"{layer}.weight"] = weight
        arrays[f"{layer}.bias"] = bias
    metadata = {
        LENS_MARK: str(_FORMAT),
        "model": Path(model.location).name if model.is_folder else model.name,
        "model_revision": model.revision,
        "fit": json.dumps(fit),
        "sha256": _hash_arrays(arrays),
    }
    try:
        with replacing(path) as scratch:
            scratch.touch()
            # safetensors makes a file that only its owner can read.
            usual_mode = scratch.stat().st_mode
            save_file(arrays, scratch, metadata)
            scratch.chmod(usual_mode)
    except (OSError, SafetensorError) as error:
        raise ReslensError(f"cannot write {path}: {first_line(error)}") from error


def _our_lens(name: str, path: Path, model: ModelFiles, n_layers: int) -> LensFile:
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
        if int(metadata[LENS_MARK]) > _FORMAT:
            raise InputError(f"the lens {name} is from a newer reslens; upgrade to read it")
        # A model that the caller loaded may have no revision. Its head tells, once it is read.
        fitted_revision = metadata["model_revision"]
        if model.revision and model.revision != fitted_revision:
            raise another_model(
                name,
                f"it was fitted to {metadata['model']} at revision {fitted_revision[:12]}, "
                f"and this is {model.name} at {model.revision[:12]}",
            )
        arrays = file.get_tensors()
    # The hash is optional in format 1.
    if "sha256" in metadata and metadata["sha256"] != _hash_arrays(arrays):
        raise InputError(
            f"the lens {name} is damaged: its numbers do not have the hash that was saved with "
            "them; copy it again, or fit another"
        )
    _check_depth(name, len(arrays) // 2, n_layers)  # a weight and a bias for each layer
    maps = {
        layer: AffineMap(arrays[f"{layer}.weight"], arrays[f"{layer}.bias"])
        for layer in range(n_layers)
    }
    return LensFile(name, maps, arrays["head_sample"])


def _hash_arrays(arrays: dict[str, Floats]) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


def _tuned_maps(name: str, folder: Path, model: ModelFiles, n_layers: int) -> Maps:
    if not all((folder / part).is_file() for part in ("config.json", "params.pt")):
        raise ValueError("the folder needs config.json and params.pt")
    config = json.loads((folder / "config.json").read_bytes())
    _check_depth(name, config["num_hidden_layers"], n_layers)
    # The published ones say "gpt2" for openai-community/gpt2, so the owner is left out.
    base = config.get("base_model_name_or_path")
    if base and Path(base).name.casefold() != Path(model.location).name.casefold():
        raise another_model(
            name,
            f"it was tuned for {base}, and this is {model.name}. If those are one model, "
            "correct base_model_name_or_path in its config.json",
        )
    saved = _unpickle(folder / "params.pt")
    maps = {}
    for layer in range(n_layers):
        weight = _floats(saved[f"{layer}.weight"])
        bias = _floats(saved[f"{layer}.bias"])  # tuned-lens cannot make a lens without one
        identity = np.eye(len(weight), dtype=np.float32)
        maps[layer] = AffineMap(identity + weight, bias)  # h + Wh + b
    return maps


def _jacobian_maps(name: str, path: Path, n_layers: int) -> Maps:
    """Its keys count blocks from 0, and it names no model."""
    weights = {int(block) + 1: _floats(matrix) for block, matrix in _unpickle(path)["J"].items()}
    if any(not 0 < layer <= n_layers for layer in weights):
        raise another_model(name, f"it reads layer {max(weights)}, and this model has {n_layers}")
    return {
        layer: AffineMap(weight, bias=np.zeros_like(weight[:, 0]))
        for layer, weight in weights.items()
        if layer < n_layers
    }


def _unpickle(path: Path) -> dict[str, Any]:
    """Tensors and plain values only: a pickle that names any other code is refused unrun."""
    import torch

    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except OSError:
        raise
    except Exception as error:  # its message would advise loading the file unsafely
        raise ValueError("it is damaged, of another kind, or holds code as well") from error


def _floats(tensor: Any) -> Floats:
    array: Floats = tensor.detach().float().numpy()
    return array


def _check_depth(name: str, lens_layers: int, n_layers: int) -> None:
    if lens_layers != n_layers:
        raise another_model(name, f"it has {lens_layers} layers, and this model {n_layers}")


def _check_numbers(lens: LensFile) -> None:
    if not lens.maps:
        raise ValueError("it maps no layer before the last")
    outputs, width = next(iter(lens.maps.values())).weight.shape
    for layer, (weight, bias) in lens.maps.items():
        rows = width if lens.head_sample is None else outputs
        if (weight.shape, bias.shape) != ((rows, width), (rows,)):
            raise ValueError(f"the map of layer {layer} has the shape {weight.shape}")
        if not (np.isfinite(weight).all() and np.isfinite(bias).all()):
            raise ValueError(f"the map of layer {layer} is not finite")
