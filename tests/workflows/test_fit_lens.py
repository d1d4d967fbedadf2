"""Fitting a lens, against ridge regression on states that transformers itself returns."""

import json
import os
import random
import re
import shutil
import signal
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file
from sklearn.linear_model import Ridge

from reslens import InputError, Lens
from reslens.core.option_parsing import parse_options
from reslens.core.progress import Progress
from reslens.tasks.data.source import DataSource
from reslens.tasks.lens import fit_regression, fit_tasks
from reslens.workflows.job.in_process import InProcess
from reslens.workflows.run.fit_lens import check_fit, run_fit, running_text, with_layer_groups
from tests.here import run_here
from tests.tiny import save_tiny
from tests.workflows.harness import HUB_ID, RESLENS, query, until

WORDS = re.findall(r"[^ ]+", "the quick brown fox jumps over a lazy dog, and great minds think.\n")
TEXT = " ".join(random.Random(0).choices(WORDS, k=3000))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fit")
    (folder / "text.txt").write_text(TEXT)
    for family in ("gpt2", "opt"):  # OPT's head is narrower than its states
        save_tiny(folder / family, family)
    return folder


def checked(folder, out, family="gpt2", dataset="text.txt", **options):
    asked = parse_options(**{"dtype": "float32", "tokens": 2500} | options)
    return with_layer_groups(check_fit(folder / family, folder / dataset, out, asked))


def fitted_here(fit):
    executor = InProcess.load(fit.model.files, fit.options)
    return run_fit(fit, executor, 1024, Progress()), executor.replica.model


@torch.no_grad()
def states_of(model, batches):
    """(layer, token, width), normalised, and what the head was given."""
    heads = []
    with model.lm_head.register_forward_pre_hook(lambda _, args: heads.append(args[0])):
        runs = [model(torch.tensor(batch), output_hidden_states=True) for batch in batches]
    x = torch.cat([torch.stack(run.hidden_states[:-1]).flatten(1, 2) for run in runs], 1).double()
    y = torch.cat([head.flatten(0, 1) for head in heads]).double()
    return (x / x.square().mean(2, True).sqrt()).numpy(), y.numpy()


@pytest.mark.parametrize("family", ["gpt2", "opt"])
@pytest.mark.draws
def test_the_lens_is_the_ridge_regression_and_its_kl_is_held_out(folder, tmp_path, family):
    fit = checked(folder, tmp_path / "own.safetensors", family)
    fitted, model = fitted_here(fit)
    (x, y), (new_x, new_y) = states_of(model, fit.batches), states_of(model, [fit.held_out])
    head = model.lm_head.weight.detach().double()

    def log_p(features):  # without each span's start token
        return (torch.tensor(features) @ head.T).log_softmax(1).unflatten(0, (16, -1))[:, 1:]

    with safe_open(fitted.path, "numpy") as file:
        assert file.metadata()["model"] == family
        for layer in range(3):
            ridge = Ridge(alpha=0.001 * len(y)).fit(x[layer], y)
            np.testing.assert_allclose(file.get_tensor(f"{layer}.weight"), ridge.coef_, atol=2e-3)
            np.testing.assert_allclose(
                file.get_tensor(f"{layer}.bias"), ridge.intercept_, atol=2e-3
            )
            final, ours = log_p(new_y), log_p(ridge.predict(new_x[layer]))
            kl = (final.exp() * (final - ours)).sum(2).mean().item()
            assert fitted.kl["after"][layer].as_py() == pytest.approx(kl, rel=1e-3)
    before, after = (fitted.kl[name].to_numpy() for name in ("before", "after"))
    assert (after[:3] < before[:3]).all() and after[3] == before[3] == 0
    assert (fitted.tokens, fitted.held_out_tokens) == (2500, 312)
    assert fitted.path.stat().st_mode == fitted.figure.stat().st_mode
    assert fitted.figure.read_bytes().startswith(b"\x89PNG")
    assert f"the fitted lens {fitted.path.name}" in str(
        Lens(folder / family, lens=fitted).inspect("a")
    )


def test_a_run_under_a_lens_is_another_run_with_the_same_last_layer(folder, tmp_path):
    fitted, _ = fitted_here(checked(folder, tmp_path / "own.safetensors"))
    (data := tmp_path / "prompts.csv").write_text("prompt,answer\nthe quick,fox\na lazy,dog\n")
    plain, under = (
        run_here(folder / "gpt2", data, tmp_path / "runs.duckdb", lens=lens)
        for lens in (None, str(fitted.path))
    )
    assert plain.run_id != under.run_id
    assert "fitted lens <b>own.safetensors</b>" in under.report.read_text()
    assert str(tmp_path) not in under.report.read_text()
    distinct = "SELECT count(DISTINCT entropy) FROM layers GROUP BY layer ORDER BY layer"
    assert query(under.db, distinct) == [(4,), (4,), (4,), (2,)]


def test_the_lens_is_the_same_however_the_work_is_divided_and_ordered(folder, tmp_path):
    fit = checked(folder, tmp_path / "lens")
    work = partial(fit_tasks.sum_shard, InProcess.load(fit.model.files, fit.options).replica)
    whole = fit_regression.make_shards(fit.batches, 10**6, 3, 3)
    pieces = fit_regression.make_shards(fit.batches, 1, 3, 2)
    assert (len(whole), len(pieces)) == (1, 2 * len(fit.batches))
    random.Random(0).shuffle(pieces)
    tokens = sum(batch.size for batch in fit.batches)
    one = fit_regression.solve("", map(work, whole), tokens).maps
    many = fit_regression.solve("", map(work, pieces), tokens).maps
    for layer in range(3):
        np.testing.assert_allclose(one[layer][0], many[layer][0], atol=1e-3)


@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="needs two cores")
def test_two_replicas_of_which_one_is_killed_fit_the_same_lens(bench, folder, tmp_path):
    (folder / "long.txt").write_text(TEXT * 14)
    alone, _ = fitted_here(checked(folder, tmp_path / "alone", dataset="long.txt", tokens=50_000))
    (bench.signals / "pause").touch()
    model = ["--model", HUB_ID, "--trust-remote-code", "--dataset", folder / "long.txt"]
    command = bench.launch(
        [*RESLENS, "fit-lens", *model, "--workers", "1:2", "--out", tmp_path / "ray", "--json"]
    )
    until(lambda: len(bench.pids("paused")) == 2 or command.process.poll(), "both replicas pause")
    os.kill(bench.pids("paused")[0], signal.SIGKILL)
    until(lambda: "lost a replica" in command.err, "the loss")
    bench.release()
    found = json.loads(command.finish())
    assert found["tokens"] == 50_000
    assert found["kl"] == [pytest.approx(row, abs=1e-4) for row in alone.kl.to_pylist()]
    arrays = load_file(found["path"])
    for name, expected in load_file(alone.path).items():
        np.testing.assert_allclose(arrays[name], expected, atol=1e-3)


def test_the_sums_of_a_70b_model_are_taken_in_groups_that_fit(folder, tmp_path, caplog):
    fit = checked(folder, tmp_path / "lens")
    facts = replace(fit.model.facts, width=8192, n_layers=80, parameters=70 * 10**9)
    large = replace(fit, model=replace(fit.model, facts=facts))
    for work_memory, at_once, passes in [(None, 40, 2), (6000, 10, 8), (1, 1, 80)]:
        options = parse_options(dtype="bfloat16", work_memory=work_memory)
        planned = with_layer_groups(replace(large, options=options))
        assert planned.layers_at_once == at_once
        assert planned.extra_bytes >= max(at_once * 8 * 8192**2, 80 * 2 * 8192**2)
        assert f"read {passes} times" in caplog.text


@given(st.integers(288, 9000), st.sampled_from([None, -1]), st.sampled_from([None, 16, 300, 4096]))
def test_each_token_is_fitted_or_held_out_and_never_both(count, start, context):
    held = fit_regression.held_out_tokens(count * 8 // 9)
    batches, spans = fit_regression.cut_spans(range(count), count - held, start, context)
    fitted = [token for batch in batches for token in batch.ravel().tolist() if token != start]
    assert fitted == list(range(count - held))
    assert not set(fitted) & set(spans.ravel().tolist())
    assert len(spans) >= 2
    for batch in (*batches, spans):
        assert batch.shape[1] <= (context or 1024)
        assert (batch[:, 0] == -1).all() == (start is not None)


def test_too_little_text_is_refused_with_the_amount_needed(folder, tmp_path, caplog):
    (folder / "short.txt").write_text(TEXT[:200])
    with pytest.raises(InputError, match=r"it has \d+ tokens.*width 32 needs at least 288"):
        checked(folder, tmp_path / "lens", dataset="short.txt")
    with pytest.raises(InputError, match=r"--tokens 100 is too few.*at least 256"):
        checked(folder, tmp_path / "lens", tokens=100)
    assert checked(folder, tmp_path / "lens", tokens=10**6).tokens < 10_000
    assert "not 1,000,000" in caplog.text


@pytest.mark.parametrize("name", ["lens.safetensors", "lens.kl.png"])
def test_a_file_that_is_not_ours_is_left_whole(folder, tmp_path, name):
    weights = (folder / "gpt2" / "model.safetensors").read_bytes()
    (tmp_path / name).write_bytes(weights)
    with pytest.raises(InputError, match=f"{name} exists"):
        checked(folder, tmp_path / "lens.safetensors")
    assert (tmp_path / name).read_bytes() == weights


def test_a_lens_inside_its_models_folder_serves_that_model(folder, tmp_path):
    model = shutil.copytree(folder / "gpt2", tmp_path / "gpt2")
    fitted, _ = fitted_here(
        checked(tmp_path, model / "lens.safetensors", dataset=folder / "text.txt", tokens=300)
    )
    assert "the fitted lens lens.safetensors" in str(Lens(model, lens=fitted).inspect("a"))


def test_text_comes_from_a_plain_file_or_a_column(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_text(content)
        return "".join(running_text(DataSource(dataset=tmp_path / name, **options)))

    prose = 'a, b\tc\n\n"an open quote, \n'
    assert read("prose.txt", prose) == prose
    rows = "\n".join(json.dumps({"id": 1, "text": text, "body": "x"}) for text in ("a", None, "b"))
    assert read("rows.jsonl", rows) == "a\nb\n"
    assert read("rows.jsonl", rows, text_column="body") == "x\nx\nx\n"
    with pytest.raises(InputError, match="no column 'text'; --text-column may be 'id', 'body'"):
        read("rows.csv", "id,body\n1,a\n")
