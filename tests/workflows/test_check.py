"""`reslens check` says right of a sound device, and names what a faulty one gets wrong."""

import json

import pytest
import torch
from torch.overrides import TorchFunctionMode
from typer.testing import CliRunner

from reslens.cli.main import app
from reslens.tasks.lens import readout, throughput
from reslens.workflows.check import _FAMILIES, _SMALL
from tests.tiny import save_tiny, tiny_model

PATHS = ["packed", "tree", "padded", "stepped", "recomputed", "lens"]


def check(*arguments):
    result = CliRunner().invoke(app, ["check", "--device", "cpu", "--json", *map(str, arguments)])
    return result.exit_code, json.loads(result.stdout), result.stderr


class FaultyAttention(TorchFunctionMode):
    """In float16, it forgets a mask of more than 64 keys: too long for the checks on loading."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        attends = func is torch.nn.functional.scaled_dot_product_attention
        if attends and args[0].dtype == torch.float16 and args[1].shape[2] > 64:
            kwargs = kwargs | {"attn_mask": None}
        return func(*args, **kwargs)


def test_each_path_is_checked_in_each_dtype_and_a_fault_is_placed(monkeypatch):
    monkeypatch.setitem(_SMALL, "hidden_size", 64)  # a CPU is slow in half precision
    monkeypatch.setitem(_FAMILIES["gemma3_text"], "head_dim", 8)
    monkeypatch.setitem(_FAMILIES["mixtral"], "head_dim", 8)
    with FaultyAttention():
        status, found, said = check()
    assert (status, found["right"], found["speed"]) == (1, False, None)
    verdicts = [(model["dtype"], model["right"]) for model in found["models"]]
    assert verdicts == [("float32", True)] * 3 + [("bfloat16", True)] * 3 + [("float16", False)] * 3
    assert all(list(model["paths"]) == PATHS for model in found["models"])
    assert "gpt2 in float16: WRONG in packed" in said and torch.__version__ in said


def test_a_model_is_checked_on_its_own_paths_and_timed(tmp_path, monkeypatch):
    monkeypatch.setattr(throughput, "_SHORTEST_TIMING", 1e-6)
    status, found, said = check("--model", save_tiny(tmp_path, "bloom"), "--dtype", "bfloat16")
    assert (status, list(found["models"][0]["paths"])) == (0, ["padded", "stepped", "lens"])
    assert found["speed"]["share"] > 0 and "of the device's matrix rate" in said


def test_logits_that_are_rounded_are_found(tmp_path, monkeypatch):
    monkeypatch.setattr(readout, "unembed", lambda rows, weight, _: (rows @ weight.T).float())
    status, _, said = check("--model", save_tiny(tmp_path), "--dtype", "bfloat16")
    assert status == 1 and "WRONG in lens" in said


@pytest.mark.parametrize(
    ("family", "mlp"), [("llama", 3 * 32 * 48), ("mixtral", 6 * 32 * 48 + 128)]
)
def test_a_token_meets_only_the_chosen_experts(family, mlp):
    model, attention = tiny_model(family), 2 * 32 * 32 + 2 * 32 * 16
    assert throughput.weights_met(model.model.layers, model.config) == 3 * (attention + mlp)
