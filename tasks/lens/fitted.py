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
        self._to_head = file.head_sample is not None
        self._maps = {
            layer: [torch.tensor(array, dtype=like.dtype, device=like.device) for array in arrays]
            for layer, arrays in file.maps.items()
        }

    def features(self, readout: Readout, residuals: Tensor) -> Tensor:
        """(position, layer, width) -> (position, layer, feature), for all but the last layer."""
        layers = []
        for layer, states in enumerate(residuals[:, :-1].unbind(1)):
            if layer not in self._maps:  # a Jacobian lens has gaps
                layers.append(readout.features(states))
                continue
            weight, bias = self._maps[layer]
            inputs = normalised(states) if self._to_head else states
            mapped = linear(inputs.to(weight), weight, bias)
            layers.append(mapped if self._to_head else readout.features(mapped))
        return torch.stack(layers, 1)


def load_lens(file: LensFile, engine: Engine) -> FittedMaps:
    """What `Engine.fitted` takes."""
    head = engine.readout.weight
    with torch.inference_mode():
        file.check_width(engine.stack.read_alone(engine.stack.probe_tokens(1)).shape[-1])
    if (known := file.head_sample) is not None:
        found = head_sample(engine.readout)
        # bfloat16 rounds a weight by up to 0.4%.
        if found.shape != known.shape or not np.allclose(found, known, rtol=0.01, atol=1e-6):
            raise another_model(file.name, "it was fitted to other weights")
    return FittedMaps(file, head)


def normalised(states: Tensor) -> Tensor:
    """Each state scaled to a root mean square of 1, in float32."""
    return torch.nn.functional.rms_norm(states.float(), states.shape[-1:])


def head_sample(readout: Readout) -> Floats:
    sample: Floats = readout.weight[:4].float().cpu().numpy()
    return sample
