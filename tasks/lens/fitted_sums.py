"""A replica's share of fitting a lens: the sums over some text, and its test on other text."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from reslens.core.errors import ReslensError
from reslens.tasks.lens.engine import Engine
from reslens.tasks.lens.fitted import head_sample, load_lens, normalised
from reslens.tasks.lens.fitted_file import Floats, LensFile
from reslens.tasks.lens.fitted_plan import Batch, Stretch, Sums
from reslens.tasks.lens.readout import overflow_message
from reslens.tasks.models.blocks import Stack
from reslens.tasks.models.devices import is_out_of_memory

# Of a held-out span. Reading one at every layer, twice, costs GPT-2 eleven forward passes of it.
_POSITIONS_READ = 64


@contextmanager
def _working() -> Iterator[None]:
    try:
        with torch.inference_mode():
            yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise ReslensError(
            "a replica ran out of memory; lower --work-memory or --workers"
        ) from error


@_working()
def sums_of(engine: Engine, stretch: Stretch) -> Sums:
    """X is a layer's state, normalised, with a constant. Y is what the last layer gives the head.

    Each layer's sums stay on the device of its state, so they spread over GPUs as the blocks do.
    """
    last = len(engine.stack.blocks)
    totals: dict[int, Tensor] = {}
    for batch in stretch.batches:
        states = _states(engine.stack, batch, {*stretch.layers, last})
        y = engine.readout.features(states[last]).float()
        for layer in stretch.layers:
            x = torch.nn.functional.pad(normalised(states.pop(layer)), (0, 1), value=1)
            both = torch.cat([x, y.to(x.device)], 1)
            if layer not in totals:
                totals[layer] = x.new_zeros(x.shape[1], both.shape[1])
            totals[layer].addmm_(x.T, both)
    if not all(total.isfinite().all() for total in totals.values()):
        raise ReslensError(overflow_message(engine.stack.dtype))
    products = [totals.pop(layer).cpu().numpy() for layer in stretch.layers]
    tokens = sum(batch.size for batch in stretch.batches)
    return Sums(stretch.layers, products, tokens, head_sample(engine.readout))


@_working()
def divergences(engine: Engine, lens: LensFile, spans: Batch) -> Floats:
    """The mean KL to the final layer, without and with `lens`: (span, 2, layer)."""
    readers = (None, load_lens(lens, engine))
    length = spans.shape[1]
    positions = list(range(length - 1, 0, -max(1, length // _POSITIONS_READ)))
    means = []
    for span in spans:
        states = engine.stack.read_alone(tuple(span.tolist()))[positions]
        for engine.fitted in readers:
            parts = states.split(engine.sizes.lens_positions)
            found = [engine.read(part, [[0]] * len(part)).kl_to_final for part in parts]
            means.append(torch.cat(found).mean(0))
    engine.fitted = None
    if not (result := torch.stack(means).unflatten(0, (-1, 2))).isfinite().all():
        raise ReslensError(overflow_message(engine.stack.dtype))
    found_kl: Floats = result.cpu().numpy()
    return found_kl


def _states(stack: Stack, batch: Batch, layers: Collection[int]) -> dict[int, Tensor]:
    """(position, width) for each of `layers`. The others take no memory."""
    kept: dict[int, Tensor] = {}
    passed = iter(range(len(stack.blocks) + 1))

    def keep(stream: Tensor) -> Tensor:
        if (layer := next(passed)) in layers:
            kept[layer] = stream.flatten(0, 1).clone()
        return stream.new_empty(0)

    ids = stack.tensor(batch.tolist())
    stack.read(keep, input_ids=ids, attention_mask=torch.ones_like(ids))
    return kept
