"""The fused kernel: its numbers, its compilation, and the trial that admits it."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from reslens.tasks.forward.sizes import Sizes
from reslens.tasks.lens import fused
from reslens.tasks.lens.reading import MEASURES
from reslens.tasks.lens.readout import Readout
from reslens.tasks.lens.tiles import TileSums, sum_tiles
from tests.lens.interpreted import CASES


@pytest.fixture(scope="module")
def interpreted():
    done = subprocess.run(
        [sys.executable, "-m", "tests.lens.interpreted"],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("case", CASES)
def test_the_kernel_gives_every_measure_as_the_plain_path_and_the_twin_do(interpreted, case):
    assert interpreted[case].keys() >= {*MEASURES, "expected_cross_entropy", "expected_rank"}
    assert all(error < 1e-4 for error in interpreted[case].values()), interpreted[case]


def test_the_kernel_gives_a_tie_to_the_lowest_id_and_does_not_hide_an_overflow(interpreted):
    assert interpreted[""] == {"top": [0, 0], "finite": [True, False]}


@pytest.mark.parametrize(("card", "dtype"), [(80, "fp32"), (90, "bf16")])
def test_the_kernel_compiles_for_tensor_cores(card, dtype):
    import triton
    from triton.backends.compiler import GPUTarget

    from reslens.tasks.lens.kernel import sum_logits

    weight = torch.empty(
        50257, 1600, dtype={"fp32": torch.float32}.get(dtype, torch.bfloat16), device="meta"
    )
    fixed = fused.constants(Readout((), weight, None, 0.5, 30.0), 48)
    pointers = [dtype, dtype, dtype, "i64", "fp32", "fp32", "i64", "i64", "fp32", "fp32", "fp32"]
    types = [*(f"*{kind}" for kind in pointers), "i32", *["constexpr"] * len(fixed)]
    aligned = {(at,): [["tt.divisibility", 16]] for at in range(len(pointers))}
    signature = dict(zip(sum_logits.arg_names, types, strict=True))
    compiled = triton.compile(
        triton.compiler.ASTSource(sum_logits, signature, fixed, aligned),
        target=GPUTarget("cuda", card, 32),
        options=fused.LAUNCH,
    )
    assert compiled.asm["cubin"] and {80: "mma.sync", 90: "wgmma"}[card] in compiled.asm["ptx"]
    assert compiled.metadata.shared <= 99 * 1024


def trial_of(kernel):
    torch.manual_seed(0)
    readout = Readout((), torch.randn(500, 16), None)
    return fused.try_kernel(readout, Sizes(1, 1, 20, 10**4, 10**4, 1), 3, kernel)


def slow(*inputs):
    time.sleep(0.05)
    return sum_tiles(*inputs)


def test_a_kernel_is_used_only_if_it_is_faster(monkeypatch):
    assert trial_of(slow)[1:] == (True, False)
    monkeypatch.setattr(fused, "sum_tiles", slow)
    assert trial_of(sum_tiles)[1:] == (True, True)


@pytest.mark.parametrize("field", [*TileSums._fields, "above_expected"])
@pytest.mark.parametrize("error", [3, torch.nan])
def test_a_kernel_that_is_wrong_in_any_sum_is_not_used(field, error):
    def wrong(*inputs):
        sums, above_expected = sum_tiles(*inputs)
        if field == "above_expected":
            return sums, above_expected + error
        return sums._replace(**{field: getattr(sums, field) + error}), above_expected

    assert trial_of(wrong)[1:] == (False, False)


def test_a_kernel_that_does_not_run_is_not_used():
    def broken(*_):
        raise RuntimeError("Failed to find C compiler")

    assert trial_of(broken) == ("it does not run: Failed to find C compiler", None, False)
