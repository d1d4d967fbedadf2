"""The lens against whole distributions."""

import pytest
import torch

from reslens.tasks.forward.sizes import Sizes
from reslens.tasks.lens.engine import Engine
from reslens.tasks.lens.reading import read_lens
from reslens.tasks.lens.readout import unembed
from tests.tiny import tiny_model
from tests.twin import layer_logits, measures

MODEL = tiny_model("llama")


@pytest.mark.parametrize(("tile", "strip"), [(1, 1), (3000, 900), (10**6, 10**6)])
@torch.inference_mode()
def test_tiles_of_any_size_give_the_whole_distributions_measures(tile, strip):
    logits, vectors = layer_logits(MODEL, [0, 5, 300, 17, 399])
    emitted, expected = [399, 0, 128, 127, 256], [[3], [0], [399, 1], [], [255]]
    sizes = Sizes(1, 1, 5, tile, strip, 1)
    residuals = vectors.transpose(0, 1).float()
    engine = Engine(MODEL)
    reading = read_lens(
        engine.readout, residuals, engine.features(residuals), sizes, expected, emitted
    )
    pairs = [(at, token) for at, own in enumerate(expected) for token in own or [emitted[at]]]
    for row, (at, token) in enumerate(pairs):
        twin = measures(logits[:, at], vectors[:, at], emitted[at], token)
        for name in twin.keys() - {"step_size", "step_angle"}:
            assert getattr(reading, name)[row].tolist() == pytest.approx(twin[name], abs=1e-4), name
        best = logits[-1, at].softmax(0).topk(5)
        assert reading.alternative_ids[row].tolist() == best.indices.tolist()
        found = reading.alternative_probabilities[row].tolist()
        assert found == pytest.approx(best.values.tolist(), 1e-4)
        margin = (best.values[0] / best.values[1]).log().item()
        assert reading.margin[row].item() == pytest.approx(margin, 1e-3)
        whole_way = (vectors[-1] - vectors[0])[at].norm().item()
        assert reading.total_step_size[row].item() == pytest.approx(whole_way)
        uniform = torch.full_like(logits[-1, at], 1 / logits.shape[2])
        from_uniform = (uniform * (uniform.log() - logits[-1, at].log_softmax(0))).sum().item()
        assert reading.self_certainty[row].item() == pytest.approx(from_uniform, abs=1e-4)


@pytest.mark.parametrize(("rows", "tokens"), [(1, 100), (3, 128), (7, 8192 * 2 + 300), (1100, 256)])
def test_every_shape_of_product_gives_the_plain_one(rows, tokens):
    torch.manual_seed(0)
    features, weight = torch.randn(rows, 16), torch.randn(tokens, 16)
    assert torch.allclose(unembed(features, weight), features @ weight.T, atol=1e-5)
