"""Whole runs on real Ray and DuckDB, against independent answers."""

import csv
import json
import os
import shlex
import subprocess
from pathlib import Path

import datasets
import numpy as np
import psutil
import pytest
import ray
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForCausalLM, AutoTokenizer

import reslens
from tests.released.usage import printed
from tests.stored import select
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer
from tests.twin import greedy, layer_logits
from tests.workflows.harness import RESLENS, alive, family_of

GPT2 = "openai-community/gpt2"
MEASURES = ["cross_entropy", "expected_cross_entropy", "entropy", "kl_to_final"]


def command(*words):
    """In this process, which spares the imports."""
    return json.loads(printed(shlex.join([*map(str, words), "--json"])))


def command_apart(*words):
    done = subprocess.run([*RESLENS, *map(str, words), "--json"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def tied_ranks(hub_model):
    """The emitted token's rank in float64, and those of any token within 2e-5 of it."""
    tokenizer = AutoTokenizer.from_pretrained(hub_model(GPT2))
    model = AutoModelForCausalLM.from_pretrained(GPT2).double()

    def ranks(prompt, layer):
        logits = layer_logits(model, [tokenizer.bos_token_id, *tokenizer.encode(prompt)])[0][:, -1]
        above = logits[layer] - logits[layer, logits[-1].argmax()]
        return range(int((above > 2e-5).sum()) + 1, int((above > -2e-5).sum()) + 1)

    return ranks


@pytest.fixture(scope="module")
def poster(hub_model, tmp_path_factory):
    if not os.environ.get("RESLENS_EPIE_DIR"):
        pytest.skip("RESLENS_EPIE_DIR does not name a copy of EPIE")
    db = tmp_path_factory.mktemp("poster") / "results.duckdb"
    return command_apart("run", "--model", hub_model(GPT2), "--dtype", "float32", "--db", db)


def test_the_poster_run_has_the_known_result_and_its_figures(poster):
    assert (poster["scored"], poster["skipped"], poster["n_correct"]) == (330, 29, 80)
    found = select(
        poster["db"], "SELECT auc FROM metrics WHERE signal = 'cross_entropy' ORDER BY layer"
    )
    known = [0.575, 0.362, 0.343, 0.348, 0.363, 0.366, 0.396, 0.458, 0.513, 0.689, 0.799, 0.872]
    assert [auc for (auc,) in found] == pytest.approx([*known, 0.9172], abs=6e-4)
    wrong, scores = zip(
        *select(poster["db"], "SELECT NOT correct, cross_entropy FROM predictions"), strict=True
    )
    assert poster["auc_low"] < poster["auc"] == pytest.approx(roc_auc_score(wrong, scores))
    drawn = [path.name for path in Path(poster["report"]).parent.iterdir()]
    for figure in ("cross_entropy_by_layer", "final_distribution", "roc"):
        assert {f"{figure}.png", f"{figure}.pdf"} <= set(drawn)


def test_every_row_of_the_poster_run_equals_the_reference(poster, shared_data, tied_ranks):
    with (shared_data / "reference" / "gpt2-epie.csv").open(newline="") as file:
        reference = list(csv.DictReader(file))
    found = select(
        poster["db"],
        f"SELECT example_id::TEXT, prompt, expected, emitted, correct::TEXT, rank, "
        f"{', '.join(f'l.{name}' for name in MEASURES)} FROM layers l "
        "JOIN predictions USING (example_id) ORDER BY l.example_id, layer",
    )
    for row, known in zip(found, reference, strict=True):
        assert list(row[:5]) == list(known.values())[:5]
        assert row[6:] == pytest.approx([float(known[name]) for name in MEASURES], abs=5e-3)
        # Deep in the vocabulary, neighbours lie closer than float32 can tell.
        if row[5] != pytest.approx(int(known["rank"]), rel=5e-3):
            assert row[5] in tied_ranks(known["prompt"], int(known["layer"])), known


def test_only_a_tie_in_float64_excuses_another_rank(poster, tied_ranks):
    ((prompt,),) = select(poster["db"], "SELECT prompt FROM predictions WHERE example_id = 244")
    assert tied_ranks(prompt, 2) == range(16, 18)  # 3e-6 apart
    assert tied_ranks("just in", 1) == range(124, 125)


def test_a_detector_from_the_run_flags_its_answers_and_refuses_another_model(poster, tmp_path):
    db, file = poster["db"], tmp_path / "detector.json"
    made = command("calibrate", poster["run_id"], "--db", db, "--out", file, "--max-error", 0.3)
    again = command("run", "--model", GPT2, "--dtype", "float32", "--db", db, "--detector", file)
    rows = select(db, "SELECT error_probability, flagged, correct FROM predictions")
    assert all(flagged == (p > made["threshold"]) for p, flagged, _ in rows)
    assert again["reused"] and again["flagged"] == sum(flagged for _, flagged, _ in rows)
    kept = [correct for _, flagged, correct in rows if not flagged]
    assert len(kept) > 30 and sum(kept) / len(kept) > 0.7

    detector = reslens.calibrate(poster["run_id"], db=db)
    scored = reslens.Lens(GPT2, dtype="float32").score("just in", detector=file)
    ((stored,),) = select(db, "SELECT error_probability FROM predictions WHERE example_id = 0")
    assert scored["error_probability"][0].as_py() == pytest.approx(stored, abs=1e-3)
    twice = reslens.run(GPT2, ["epie", "epie"], db, dtype="float32")
    assert [(result.run_id, result.reused) for result in twice] == [(poster["run_id"], True)] * 2
    with pytest.raises(reslens.InputError, match="the detector was made for"):
        reslens.run(save_tiny(tmp_path / "tiny"), "idioms", db, detector=detector)
    with pytest.warns(UserWarning):
        assert reslens.calibrate(poster["run_id"], db=db, max_error=0.001).threshold is None


@pytest.mark.slow
def test_a_sweep_from_python_goes_on_after_a_failure_and_leaves_nothing_behind(tmp_path, capsys):
    good, broken = save_tiny(tmp_path / "good"), save_tiny(tmp_path / "broken", seed=1)
    (broken / "model.safetensors").write_bytes(b"cut off")
    tokenizer, model = tiny_tokenizer(), tiny_model()
    prompts = ["the cat", "a dog", "the river"]
    rows = {"Question": prompts, "answer": ["no such word"] * 3, "topic": ["a", "b", "a"]}
    sets = [datasets.Dataset.from_dict(rows), "idioms"]
    before, environment = set(family_of(psutil.Process())), dict(os.environ)

    db = tmp_path / "results.duckdb"
    results = reslens.run(
        [broken, good], sets, db, limit=np.int64(3), template="Q: {prompt}", device="cpu"
    )
    assert [result.status for result in results] == ["failed"] * 2 + ["complete"] * 2
    assert capsys.readouterr().err.count(f"loading {good}\n") == 1  # for both data sets
    assert "cannot load the weights" in results[0].error and results[3].comparison.exists()
    assert not ray.is_initialized() and not alive(set(family_of(psutil.Process())) - before)
    assert all(os.environ.get(name) == environment.get(name) for name in ("HOME", "RAY_AUTH_TOKEN"))

    own = results[2]
    assert own.summary["auc"] is None and "wrong" in own.summary["auc_note"] and own.report.exists()
    found = select(
        db,
        "SELECT prompt, extra->>'topic', token_id FROM predictions JOIN tokens "
        f"USING (run_id, example_id) WHERE run_id = '{own.run_id}' ORDER BY example_id",
    )
    said = [greedy(model, [0, *tokenizer.encode(f"Q: {prompt}")], 1)[0] for prompt in prompts]
    assert found == list(zip(prompts, rows["topic"], said, strict=True))


def test_many_prompts_generate_on_ray_what_each_does_alone(on_ray, tmp_path):
    model, db = save_tiny(tmp_path / "tiny"), tmp_path / "results.duckdb"
    (tmp_path / "prompts.txt").write_text("the cat sat\na dog\nthe river\n")
    words = ["generate", "--model", model, "--dataset", tmp_path / "prompts.txt", "--db", db]
    words += ["--top-p", 0.9, "--max-new-tokens", 6, "--shard-tokens", 30, "--device", "cpu"]
    assert command(*words)["scored"] == 3
    alone = reslens.Lens(model).generate("the cat sat", max_new_tokens=6, top_p=0.9, seed=0)
    assert select(db, "SELECT emitted FROM predictions WHERE example_id = 0") == [(alone.text,)]
    assert command(*words)["reused"]
