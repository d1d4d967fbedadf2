"""oneDNN's products, which only some processors choose, are forced here on any."""

import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reslens.tasks.lens.engine import Engine
from reslens.tasks.models import products
from tests.tiny import tiny_model

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture(autouse=True, scope="module")
def forced():
    with pytest.MonkeyPatch.context() as patch, torch.inference_mode():
        patch.setattr(products, "suits_processor", lambda: True)
        patch.setattr(products, "_SMALLEST_WEIGHT", 1)
        yield


def operators(work):
    with torch.profiler.profile() as profile:
        result = work()
    return result, {event.key for event in profile.key_averages()}


LAYOUTS = {
    "plain": lambda t: t,
    "transposed": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
    "strided": lambda t: t.repeat_interleave(2, -1)[..., ::2],
    "offset": lambda t: torch.cat([t, t])[len(t) :],
}


@given(
    rows=st.lists(st.integers(0, 5), max_size=3),
    width=st.integers(1, 40),
    outputs=st.integers(1, 40),
    layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 3),
    biased=st.booleans(),
)
def test_any_shape_and_layout_gives_float64s_product(rows, width, outputs, layouts, biased):
    torch.manual_seed(0)
    shapes = ((*rows, width), (outputs, width), (outputs,))[: 2 + biased]
    tensors = [LAYOUTS[how](torch.randn(s)) for how, s in zip(layouts, shapes, strict=False)]
    expected = torch.nn.functional.linear(*(tensor.double() for tensor in tensors))
    torch.testing.assert_close(products.linear(*tensors).double(), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2", "opt", "mixtral"])
def test_a_model_is_read_by_onednn_with_its_own_numbers(family):
    model, tokens = tiny_model(family), (0, 5, 9, 33, 7)
    engine = Engine(model)
    own = model(torch.tensor([tokens]), output_hidden_states=True)

    def read():
        [(_, residuals)] = engine.residuals([tokens])
        return residuals[0], engine.read(residuals, [[0]])

    (residuals, reading), used = operators(read)
    assert "mkldnn::_linear_pointwise" in used
    assert "aten::addmm" not in used
    states = torch.stack([state[0, -1] for state in own.hidden_states[:-1]])
    torch.testing.assert_close(residuals[:-1], states, atol=1e-4, rtol=1e-4)
    surprise = -own.logits[0, -1].log_softmax(0).max()
    assert reading.cross_entropy[0, -1].item() == pytest.approx(surprise.item(), abs=1e-4)


def test_torchs_own_switch_turns_it_off(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    _, used = operators(lambda: products.linear(torch.ones(4, 4), torch.ones(4, 4)))
    assert "aten::mm" in used
    assert "mkldnn::_linear_pointwise" not in used


def test_plans_for_old_shapes_are_dropped():
    """Or memory would grow with every new length of a batch. oneDNN says when it plans anew."""
    script = (
        "import torch; from reslens.tasks.models import products as p\n"
        "p.suits_processor = lambda: True\n"
        "for rows in (*range(2, 60), 2): p.linear(torch.ones(rows, 256), torch.ones(256, 256))"
    )
    told = subprocess.run(
        ["env", "ONEDNN_VERBOSE=profile_create", sys.executable, "-c", script],
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    assert (
        len([line for line in told.splitlines() if "cache_miss" in line and "mb2ic" in line]) == 2
    )
