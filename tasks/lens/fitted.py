"""A fitted lens on a model's device: each layer's map, applied before the model's own head."""

import numpy as np
import torch
from torch import Tensor

from reslens.tasks.lens.engine import Engine
from reslens.tasks.lens.fitted_file import Floats, LensFile, another_model
from reslens.tasks.lens.readout import Readout
from reslens.tasks.models.products import linear


class FittedMaps:
    def __init__(self, file: LensFile, like: Tensor) -> None:
        self._maps_to_head = file.head_sample is not None
        self._weights: dict[int, Tensor] = {}
        self._biases: dict[int, Tensor] = {}
        for layer, (weight, bias) in file.maps.items():
            self._weights[layer] = torch.tensor(weight, dtype=like.dtype, device=like.device)
            self._biases[layer] = torch.tensor(bias, dtype=like.dtype, device=like.device)

    def features(self, readout: Readout, layer: int, states: Tensor) -> Tensor:
        """(position, width) -> (position, feature)"""
        if layer not in self._weights:  # a Jacobian lens has gaps
            return readout.features(states)
        weight, bias = self._weights[layer], self._biases[layer]
        if self._maps_to_head:
            return linear(normalised(states).to(weight), weight, bias)
        return readout.features(linear(states.to(weight), weight, bias))


def load_lens(file: LensFile, engine: Engine) -> FittedMaps:
    """What `Engine.fitted` takes."""
    with torch.inference_mode():
        file.check_width(engine.stack.read_alone(engine.stack.probe_tokens(1)).shape[-1])
    if file.head_sample is not None and not _is_head_of(engine.readout, file.head_sample):
        raise another_model(file.name, "it was fitted to other weights")
    return FittedMaps(file, like=engine.readout.weight)


def _is_head_of(readout: Readout, sample: Floats) -> bool:
    actual = head_sample(readout)
    # bfloat16 rounds a weight by up to 0.4%.
    return actual.shape == sample.shape and np.allclose(actual, sample, rtol=0.01, atol=1e-6)


def normalised(states: Tensor) -> Tensor:
    """Each state scaled to a root mean square of 1, in float32."""
    return torch.nn.functional.rms_norm(states.float(), states.shape[-1:])


def head_sample(readout: Readout) -> Floats:
    sample: Floats = readout.weight[:4].float().cpu().numpy()
    return sample
