"""The real GPT-2 against values that were computed elsewhere."""

import csv
import json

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


def reference_rows(shared_data, name, count):
    with (shared_data / name).open(newline="") as file:
        return list(csv.DictReader(file))[:count]


def test_given_answers_equal_the_reference(lens, shared_data):
    rows = reference_rows(shared_data, "inputs/cities/cities.csv", 30)
    prompts = [f"The city of {row['city']} is in" for row in rows]
    found = lens.score(prompts, [row["country"] for row in rows])
    known = reference_rows(shared_data, "reference/gpt2-cities.csv", 30)
    assert found["n_tokens"].to_pylist() == [int(row["tokens"]) for row in known]
    expected = [float(row["sequence_cross_entropy"]) for row in known]
    assert found["sequence_cross_entropy"].to_pylist() == pytest.approx(expected, abs=5e-3)


def test_choices_equal_the_harness(lens, shared_data):
    lines = (shared_data / "inputs/arc_easy/arc_easy.jsonl").read_text().splitlines()[:6]
    rows = list(map(json.loads, lines))
    prompts, choices = [f"{r['query']}\nAnswer:" for r in rows], [r["choices"] for r in rows]
    found = lens.score(prompts, choices=choices, bos=False)
    known = reference_rows(shared_data, "reference/gpt2-arc-easy.csv", 24)
    best = [max(float(r["log_probability"]) for r in known[at : at + 4]) for at in range(0, 24, 4)]
    assert [-v for v in found["sequence_cross_entropy"].to_pylist()] == pytest.approx(
        best, abs=5e-3
    )
