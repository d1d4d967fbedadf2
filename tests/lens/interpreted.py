"""Runs the fused kernel in Triton's interpreter, which a process must choose before importing it.

Prints, for each case, the greatest error of each measure against whole distributions in float64.
"""

import json

import torch

from reslens.tasks.forward.sizes import Sizes
from reslens.tasks.lens import fused
from reslens.tasks.lens.fused import sum_fused
from reslens.tasks.lens.reading import read_lens
from reslens.tasks.lens.readout import Readout
from reslens.tasks.lens.tiles import sum_tiles
from tests.twin import measures

SIZES = Sizes(1, 1, 1, 10**5, 10**5, 1)
# Each leaves the last block of rows, tokens and features partly empty.
CASES = {
    "plain, over two tiles": {"vocabulary": 1100, "positions": 2, "width": 20},
    "bias and scale": {"bias": True, "scale": 0.3},
    "soft cap": {"bias": True, "scale": 0.6, "cap": 5.0},  # not so deep in the cap that tops tie
    "float16": {"dtype": torch.float16, "width": 72},
    "two groups of row blocks": {"positions": 9, "layers": 34, "vocabulary": 60, "width": 8},
    "one row": {"positions": 1, "layers": 2},
}


def errors(positions=5, layers=4, width=40, vocabulary=150, dtype=torch.float32, **head):
    torch.manual_seed(0)
    weight, features = torch.randn(vocabulary, width), torch.randn(positions, layers, width)
    weight, features = weight.to(dtype), features.to(dtype)
    bias = torch.randn(vocabulary) - 50 * ("cap" not in head) if head.pop("bias", False) else None
    readout = Readout((), weight, bias, **head)
    emitted = torch.linspace(vocabulary - 1, 0, positions).long().tolist()
    expected = [[7, vocabulary - 1, 0][: (3 - at) % 4] for at in range(positions)]
    kernel, plain = (
        read_lens(readout, features, features, SIZES, expected, emitted, summer)
        for summer in (sum_fused, sum_tiles)
    )
    logits = (features.double() @ weight.double().T + (0 if bias is None else bias)) * readout.scale
    logits = readout.cap * (logits / readout.cap).tanh() if readout.cap else logits
    found = {name: (ours - getattr(plain, name)).abs().max() for name, ours in vars(kernel).items()}
    pairs = [(at, token) for at, own in enumerate(expected) for token in own or [emitted[at]]]
    for row, (at, token) in enumerate(pairs):
        twin = measures(logits[at], features[at].double(), emitted[at], token)
        for name in twin.keys() - {"step_size", "step_angle"}:
            found[name] = max(
                found[name], abs(getattr(kernel, name)[row].numpy() - twin[name]).max()
            )
    return {name: float(error) for name, error in found.items()}


def edge_cases():
    """Equal rows of the head tie everywhere, and one position has overflowed."""
    readout, features = Readout((), torch.ones(100, 16), None), torch.ones(2, 2, 16)
    features[1, 0, 0] = torch.nan
    found = read_lens(readout, features.nan_to_num(), features, SIZES, [[]] * 2, [3, 3], sum_fused)
    return {"top": found.top_token_id[:, 0].tolist(), "finite": found.finite().tolist()}


if __name__ == "__main__":
    fused._ROW_BLOCKS = 2
    print(json.dumps({name: errors(**case) for name, case in CASES.items()} | {"": edge_cases()}))
