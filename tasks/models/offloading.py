"""A model whose weights do not all stay in memory: some blocks are read from disk as they run.

transformers and accelerate place the blocks, and say which file holds each weight. That is the
checkpoint itself, unless loading changes a weight's layout. What the system has room for comes
from its page cache, which all replicas on a node share.

accelerate's own hook maps the whole file and allocates anew for each weight. Linux refuses such a
map of a file that is larger than memory, and reading takes four times as long. So the hook here
maps one weight at a time, and copies each block into the same buffer.
"""

import json
import logging
import re
import subprocess
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import safetensors
import torch
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from accelerate.utils import set_module_tensor_to_device
from torch import Tensor, nn

from reslens.core.errors import ReslensError
from reslens.tasks.models.blocks import block_matrices, find_blocks, least_resident

_ALIGNMENT = 256  # bytes, of each matrix in the buffer
_STORED_DTYPES = {
    "F32": torch.float32,
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F64": torch.float64,
}
_DISK_IS_FULL = re.compile("No space left on device|quota exceeded")
_OPENING_CHECKPOINTS = ("transformers.modeling_utils", "transformers.integrations.accelerate")
_ACCELERATE_LOG = logging.getLogger("accelerate.big_modeling")  # it warns that it has offloaded
# Ray ends a replica, and its children, with no chance to tidy up. This grandchild outlives both.
_REMOVE_ONCE_INPUT_CLOSES = 'exec 3<&0; (trap "" HUP INT TERM; read _ <&3; rm -rf "$0") &'


def offloading_map(empty_model: Any, device: str, room: int) -> dict[str, str]:
    """A `device_map` that keeps at most `room` parameters: all but the blocks, and the first ones.

    The lens needs the head at every layer, so accelerate's own choice, the last modules, is wrong.
    """
    blocks = find_blocks(empty_model)
    path = _name_of(blocks, empty_model).split(".")
    device_map = {}
    for depth, step in enumerate(path):
        parent = empty_model.get_submodule(".".join(path[:depth]))
        for name in {*parent._modules, *parent._parameters, *parent._buffers} - {step}:
            device_map[".".join([*path[:depth], name])] = device
    room -= least_resident(empty_model)
    for index, block in enumerate(blocks):
        room -= sum(block_matrices(block))
        device_map[".".join([*path, str(index)])] = device if room >= 0 else "disk"
    return device_map


def load_offloaded(
    from_pretrained: Callable[..., tuple[Any, Any]], device_map: dict[str, str], device: str
) -> tuple[Any, Any]:
    """The model and the report of `from_pretrained`. No file with a name is left behind."""
    try:
        with _scratch_folder() as folder, ExitStack() as patches:
            for module in _OPENING_CHECKPOINTS:  # it has no argument for this
                patches.enter_context(patch(f"{module}.safe_open", _open_unmapped))
            patches.enter_context(patch.object(_ACCELERATE_LOG, "disabled", True))
            model, report = from_pretrained(device_map=device_map, offload_folder=folder)
            if not report["missing_keys"]:
                _read_as_they_run(model, device_map, torch.device(device))
            return model, report
    except (OSError, safetensors.SafetensorError) as error:
        if not _DISK_IS_FULL.search(str(error)):
            raise
        raise ReslensError(
            f"the disk that holds {tempfile.gettempdir()} is full, and this model's weights must "
            "be rewritten there; set TMPDIR to a folder with room, or raise --weight-memory"
        ) from error


class _WeightFile:
    """A safetensors file. It stays open, and so may be removed or replaced meanwhile."""

    def __init__(self, path: str) -> None:
        self._file = Path(path).open("rb")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        header_bytes = int.from_bytes(self._file.read(8), "little")
        self._header = json.loads(self._file.read(header_bytes))
        self._data_start = self._file.tell()

    def mapped(self, key: str) -> Tensor:
        """Its pages are read when they are used, and leave this process with the tensor."""
        entry = self._header[key]
        start, stop = entry["data_offsets"]
        data = np.memmap(self._file, np.uint8, "c", self._data_start + start, stop - start)
        return torch.from_numpy(data).view(_STORED_DTYPES[entry["dtype"]]).view(entry["shape"])


@dataclass(frozen=True)
class _StoredMatrix:
    # Not its name in the block, which an adapter changes.
    module: nn.Module
    attribute: str
    read: Callable[[], Tensor]
    place: Tensor  # in the buffer

    def bring(self) -> None:
        self._set(self.place.copy_(self.read()))

    def drop(self) -> None:
        """What stands in takes no memory, and spoils any number that is computed from it."""
        self._set(self.place.new_full((), torch.nan).expand_as(self.place))

    def _set(self, value: Tensor) -> None:
        set_module_tensor_to_device(
            self.module, self.attribute, value.device, value, clear_cache=False
        )


class _BlockReader(ModelHook):  # type: ignore[misc]
    def __init__(self, matrices: list[_StoredMatrix]) -> None:
        self._matrices = matrices

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        for matrix in self._matrices:
            matrix.bring()
        return args, kwargs

    def post_forward(self, module: nn.Module, output: Any) -> Any:
        for matrix in self._matrices:
            matrix.drop()
        return output


def _read_as_they_run(model: Any, device_map: dict[str, str], device: torch.device) -> None:
    """Put our hook in the place of accelerate's."""
    names = [name for name, place in device_map.items() if place == "disk"]
    blocks = {name: model.get_submodule(name) for name in names}
    index = _file_index(model)
    remove_hook_from_module(model, recurse=True)
    del model.hf_device_map  # or peft would put accelerate's hooks back
    opened = cache(_WeightFile)
    buffer_bytes = max(sum(map(_aligned, _matrices(block))) for block in blocks.values())
    buffer = torch.empty(buffer_bytes, dtype=torch.uint8, device=device)

    for block_name, block in blocks.items():
        matrices, start = [], 0
        for name, weight in list(block.named_parameters(remove_duplicate=False)):
            entry = index[f"{block_name}.{name}"]
            read = partial(opened(entry["safetensors_file"]).mapped, entry["weight_name"])
            if read().shape != weight.shape:
                raise ValueError(
                    f"{entry['weight_name']} has another shape than the configuration gives it"
                )
            if weight.ndim < 2:
                set_module_tensor_to_device(block, name, device, read().clone())
                continue
            owner, _, attribute = name.rpartition(".")
            place = buffer[start : start + weight.nbytes].view(weight.dtype).view(weight.shape)
            matrices.append(_StoredMatrix(block.get_submodule(owner), attribute, read, place))
            matrices[-1].drop()
            start += _aligned(weight)
        add_hook_to_module(block, _BlockReader(matrices))
    find_blocks(model).are_offloaded = True  # type: ignore[assignment]


def _file_index(model: Any) -> dict[str, dict[str, str]]:
    """Where each offloaded weight lies. accelerate's hooks all share it."""
    hooks = (getattr(module, "_hf_hook", None) for module in model.modules())
    offloading: Any = next(hook for hook in hooks if getattr(hook, "offload", False))
    return dict(offloading.weights_map.dataset.index)


def _matrices(block: nn.Module) -> list[Tensor]:
    weights = block.named_parameters(remove_duplicate=False)
    return [weight for _, weight in weights if weight.ndim > 1]


def _aligned(weight: Tensor) -> int:
    return -(-weight.nbytes // _ALIGNMENT) * _ALIGNMENT


def _name_of(module: nn.Module, model: nn.Module) -> str:
    return str(next(name for name, other in model.named_modules() if other is module))


def _open_unmapped(path: str, **_: Any) -> Any:
    return safetensors.safe_open(path, framework="pt", backend="pread")


@contextmanager
def _scratch_folder() -> Iterator[str]:
    """It is removed however this process ends."""
    scratch = tempfile.TemporaryDirectory(prefix="reslens-weights-", ignore_cleanup_errors=True)
    with (
        scratch as folder,
        subprocess.Popen(
            ["sh", "-c", _REMOVE_ONCE_INPUT_CLOSES, folder],
            stdin=subprocess.PIPE,
            start_new_session=True,
        ),
    ):
        yield folder
