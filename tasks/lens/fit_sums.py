"""A replica's share of fitting a lens: the sums over some text, and its test on other text."""

import itertools
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from reslens.core.errors import ReslensError
from reslens.tasks.lens.engine import Engine
from reslens.tasks.lens.fit_regression import Batch, RegressionShard, RegressionSums
from reslens.tasks.lens.fitted import head_sample, load_lens, normalised
from reslens.tasks.lens.fitted_file import Floats, LensFile
from reslens.tasks.lens.readout import overflow_message
from reslens.tasks.models.blocks import Stack
from reslens.tasks.models.devices import is_out_of_memory

# Of a held-out span. Reading one at every layer, twice, costs GPT-2 eleven forward passes of it.
_POSITIONS_READ = 64


@contextmanager
def _inference_within_memory() -> Iterator[None]:
    try:
        with torch.inference_mode():
            yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise ReslensError(
            "a replica ran out of memory; lower --work-memory or --workers"
        ) from error


@_inference_within_memory()
def regression_sums(engine: Engine, shard: RegressionShard) -> RegressionSums:
    """X is a layer's state, normalised, with a constant. Y is what the last layer gives the head.

    Each layer's sums stay on the device of its state, so they spread over GPUs as the blocks do.
    """
    last_layer = len(engine.stack.blocks)
    totals: dict[int, Tensor] = {}
    for batch in shard.batches:
        states = _states(engine.stack, batch, {*shard.layers, last_layer})
        y = engine.readout.features(states[last_layer]).float()
        for layer in shard.layers:
            x = torch.nn.functional.pad(normalised(states.pop(layer)), (0, 1), value=1)
            x_and_y = torch.cat([x, y.to(x.device)], 1)
            if layer not in totals:
                totals[layer] = x.new_zeros(x.shape[1], x_and_y.shape[1])
            totals[layer].addmm_(x.T, x_and_y)
    if not all(total.isfinite().all() for total in totals.values()):
        raise ReslensError(overflow_message(engine.stack.dtype))
    products = {layer: totals.pop(layer).cpu().numpy() for layer in shard.layers}
    return RegressionSums(products, shard.tokens, head_sample(engine.readout))


@_inference_within_memory()
def held_out_kl(engine: Engine, lens: LensFile, spans: Batch) -> Floats:
    """The mean KL to the final layer, without and with `lens`: (span, 2, layer)."""
    fitted = load_lens(lens, engine)
    length = spans.shape[1]
    stride = max(1, length // _POSITIONS_READ)
    positions = list(range(length - 1, 0, -stride))
    by_span = []
    for span in spans:
        states = engine.stack.read_alone(tuple(span.tolist()))[positions]
        engine.fitted = fitted
        with_lens = _mean_kl(engine, states)
        engine.fitted = None
        by_span.append(torch.stack([_mean_kl(engine, states), with_lens]))
    kl: Floats = torch.stack(by_span).cpu().numpy()
    if not np.isfinite(kl).all():
        raise ReslensError(overflow_message(engine.stack.dtype))
    return kl


def _mean_kl(engine: Engine, states: Tensor) -> Tensor:
    """(position, layer, width) -> (layer,)"""
    groups = states.split(engine.sizes.lens_positions)
    readings = [engine.read(group, [[0]] * len(group)) for group in groups]
    return torch.cat([reading.kl_to_final for reading in readings]).mean(0)


def _states(stack: Stack, batch: Batch, layers: Collection[int]) -> dict[int, Tensor]:
    """(position, width) for each of `layers`. The others take no memory."""
    kept: dict[int, Tensor] = {}
    layer_numbers = itertools.count()  # `keep` is called for each layer in turn

    def keep(stream: Tensor) -> Tensor:
        layer = next(layer_numbers)
        if layer in layers:
            kept[layer] = stream.flatten(0, 1).clone()
        return stream.new_empty(0)

    ids = stack.tensor(batch.tolist())
    stack.read(keep, input_ids=ids, attention_mask=torch.ones_like(ids))
    return kept
