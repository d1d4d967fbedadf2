"""The real GPT-2 against values that were computed elsewhere."""

import csv

import pytest

from reslens import Lens


@pytest.fixture(scope="module")
def lens(hub_model):
    return Lens(hub_model("openai-community/gpt2"), dtype="float32")


def test_each_layer_is_normed_by_its_own_statistics(lens):
    found = lens.trace(["just in"], bos=False)["cross_entropy"].to_pylist()
    assert [found[0], found[1], found[12]] == pytest.approx([16.354, 0.972, 1.540], abs=2e-3)


def test_a_short_prompt_is_the_same_among_long_ones(lens):
    alone = lens.trace(["carpe"])
    among = lens.trace(["carpe", "carpe diem, as they say " * 9, "a " * 70]).slice(0, 13)
    for name in ("cross_entropy", "entropy", "kl_to_final"):
        assert among[name].to_pylist() == pytest.approx(alone[name].to_pylist(), abs=1e-3)


def test_alan_turing_equals_the_reference(lens, shared_data):
    with (shared_data / "reference" / "gpt2-alan-turing.csv").open(newline="") as file:
        reference = list(csv.DictReader(file))
    expected = [float(row[f"layer_{layer}"]) for row in reference for layer in range(13)]
    generated = lens.generate("Alan Turing", max_new_tokens=13)
    for found in (generated, lens.generate("Alan Turing", text=generated.text)):
        assert found.tokens["token"].to_pylist() == [row["token"] for row in reference]
        assert found.layers["cross_entropy"].to_pylist() == pytest.approx(expected, abs=5e-3)
