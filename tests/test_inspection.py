"""`Lens.inspect` and `reslens inspect`, against the model's own modules."""

import json
import re

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from reslens import InputError, Lens
from reslens.cli.main import app
from reslens.core.files import refuse_run_report
from reslens.core.option_parsing import parse_options
from reslens.inspection import inspect_text
from reslens.tasks.models import loading
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer

TEXT = "the quick brown fox jumps over"


@pytest.fixture(scope="module")
def lens():
    return Lens(tiny_model(), tiny_tokenizer())


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
@torch.no_grad()
def test_every_cell_is_that_layer_through_the_models_own_head(family):
    model, tokenizer = tiny_model(family), tiny_tokenizer()
    view = Lens(model, tokenizer, work_memory=1).inspect(TEXT * 12, track=["the", "zebra"])
    ids = torch.tensor([0, *tokenizer.encode(TEXT * 12)])
    output = model(ids[None], output_hidden_states=True)
    states = torch.cat(output.hidden_states[:-1]).transpose(0, 1)
    np.testing.assert_allclose(view.states[:, :-1], states, atol=1e-4)
    assert view.states.shape == (len(ids), 4, 32)

    if family == "gpt2":
        early = model.lm_head(model.transformer.ln_f(states))
    else:
        early = 2 * (model.lm_head(model.model.norm(states)) / 2).tanh()
    log_p = torch.cat([early, output.logits[0, :, None]], 1).log_softmax(2)
    p, after = log_p.exp(), log_p[range(len(ids) - 1), :, ids[1:]]
    expected = {
        "top_token_id": log_p.argmax(2),
        "top_probability": p.amax(2),
        "entropy": -(p * log_p).sum(2),
        "kl_to_final": (p[:, -1:] * (log_p[:, -1:] - log_p)).sum(2),
        "cross_entropy": -after,
        "rank": (log_p[:-1] > after[..., None]).sum(2) + 1,
    }
    for name, values in expected.items():
        np.testing.assert_allclose(view.layers[name].drop_null(), values.flatten(), atol=1e-4)
    assert "".join(view.tokens) == "<s>" + TEXT * 12
    assert view.layers["next_token"].to_pylist()[::4] == [*view.tokens[1:], None]

    words = log_p[..., [tokenizer.encode(word)[0] for word in (" the", " zebra")]]
    ranks = (log_p[..., None, :] > words[..., None]).sum(3) + 1
    np.testing.assert_allclose(view.tracked["probability"], words.exp().flatten(), atol=1e-5)
    assert view.tracked["rank"].to_pylist() == ranks.flatten().tolist()
    assert view.tracked["word"].to_pylist()[:2] == ["the", "zebra"]
    assert "zebra (as “" in str(view)


def test_the_figure_writes_each_top_token_until_the_text_is_too_long(lens):
    view = lens.inspect("$the$ " + TEXT * 15, track="dog")
    assert len(view.tokens) > 60 and not view.plot().axes[0].texts
    figure = view.plot("entropy", range(1, 3))
    grid, probability, _ = figure.axes
    assert [text.get_text() for text in grid.texts[:2]] == ["$", "1"]
    assert len(grid.texts) == 2 * (2 + 4)
    followed = view.tracked["probability"].to_numpy().reshape(-1, 4)[2]
    np.testing.assert_allclose(probability.lines[0].get_ydata(), followed)
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_a_terminal_gets_shades_or_else_numbers_and_no_control_code(lens, monkeypatch):
    view = lens.inspect("a\x1b[2J [red]b\n")
    plain = str(view)
    assert "\x1b" not in plain and "\\x1b" in plain
    assert f"{view.layers['top_probability'][-1].as_py():.1%}" in plain.splitlines()[-3]
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm-256color", "COLUMNS": "40"}.items():
        monkeypatch.setenv(name, value)
    coloured = str(view)
    bare = re.sub(r"\x1b\[[0-9;]*m", "", coloured)
    assert bare != coloured and "\x1b" not in bare
    assert max(map(len, bare.splitlines()[3 : 4 + len(view.tokens)])) <= 40


def with_parts(lens, text, track):
    return inspect_text(lens._executor, text, track, parse_options(), parts=True)


@torch.no_grad()
def test_the_parts_show_the_models_logit_in_a_table_a_terminal_a_figure_and_a_page(lens, tmp_path):
    tokenizer, words = tiny_tokenizer(), ["dog", "<b>\x1b$"]
    view = with_parts(lens, TEXT, words)
    logits = tiny_model()(torch.tensor([[0, *tokenizer.encode(TEXT)]])).logits[0]
    dog = logits[:, tokenizer.encode(" dog")[0]]

    rows = [row for row in view.parts.to_pylist() if row["word"] == "dog"]
    for position, logit in enumerate(dog.tolist()):
        parts = [row for row in rows if row["position"] == position]
        assert sum(row["contribution"] for row in parts) == pytest.approx(logit, abs=1e-4)
    in_blocks = [(layer, part) for layer in (1, 2, 3) for part in ("attention", "mlp")]
    named = [(row["layer"], row["part"]) for row in parts]
    assert named == [(0, "embedding"), *in_blocks, (3, "bias")]

    assert re.search(rf"bias +{dog[-1] - logits[-1].mean():.2f} +{dog[-1]:.2f}\n", str(view))
    assert "\x1b" not in str(view)
    panel = view.plot_parts().axes[1]
    assert panel.get_title("left") == f"dog: logit {dog[-1]:.2f}"
    attention = [row["contribution"] for row in parts if row["part"] == "attention"]
    assert [bar.get_height() for bar in panel.containers[0]] == pytest.approx(attention)

    page = view.save(tmp_path).read_text()
    section = page[page.index('<section id="parts"') : page.index("<footer")]
    assert f">{dog[-1]:.2f}<" in section and "<img" in section and "&lt;b&gt;" in section
    assert (tmp_path / "parts.pdf").exists() and 'id="parts"' in view._repr_html_()
    refuse_run_report(tmp_path / "report.html")  # it is none, so it may be saved again


def test_a_model_whose_parts_do_not_add_up_is_refused_for_that_alone():
    lens = Lens(tiny_model("opt", do_layer_norm_before=False), tiny_tokenizer())
    with pytest.raises(InputError, match=r"cannot use --parts with .*layer 1 is not"):
        with_parts(lens, TEXT, "dog")
    assert len(lens.inspect(TEXT, "dog").tracked)


def test_a_runs_report_is_not_replaced(lens, tmp_path):
    generation = lens.generate("the cat", max_new_tokens=1)
    stored_page = generation.save(tmp_path / generation._run.info.run_id)
    (run_page := tmp_path / "moved" / "report.html").parent.mkdir()
    run_page.write_text("<title>gpt2 on epie · reslens</title>")
    (tmp_path / "link").symlink_to(stored_page.parent)
    view = lens.inspect(TEXT)
    for page in (stored_page, run_page, tmp_path / "link" / "report.html"):
        before = page.read_bytes()
        for out in (page, page.parent):
            with pytest.raises(InputError, match="is the report of a run"):
                view.save(out)
        assert page.read_bytes() == before
    refuse_run_report(stored_page.parent.rename(tmp_path / "saved") / "report.html")


def test_bad_input_is_named(lens):
    view = lens.inspect(TEXT)
    assert len(view.tracked) == 0
    for call, cause in [
        (lambda: lens.inspect(" "), "empty"),
        (lambda: lens.inspect([TEXT]), "one text"),
        (lambda: lens.inspect(TEXT, track=[""]), "word to track is empty"),
        (lambda: lens.inspect(TEXT * 200), "context length"),
        (lambda: with_parts(lens, TEXT, ()), "needs a word"),
        (lambda: view.parts, "parts=True"),
        (lambda: view.plot_parts(500), "no such position"),
        (lambda: view.plot("red"), "not one of probability"),
        (lambda: view.plot(positions=range(500, 510)), "no such positions"),
    ]:
        with pytest.raises(InputError, match=cause):
            call()


def test_the_command_saves_a_page_and_refuses_before_loading(tmp_path, monkeypatch):
    def invoke(*arguments):
        command = ["inspect", "--model", str(tmp_path / "model"), *map(str, arguments)]
        return CliRunner().invoke(app, command, catch_exceptions=False).stdout

    save_tiny(tmp_path / "model")
    found = json.loads(invoke(TEXT, "--track", "dog", "--json", "--out", tmp_path / "page.html"))
    assert len(found["layers"]) == len(found["tracked"]) == 4 * len(found["tokens"])
    assert str(tmp_path) not in (page := (tmp_path / "page.html").read_text())
    assert "model, layer by layer" in page
    with_option = json.loads(invoke(TEXT, "--track", "dog", "--parts", "--json"))
    assert "parts" not in found and len(with_option["parts"]) == 8 * len(found["tokens"])
    assert "Positions 2 to 3 of" in invoke(TEXT, "--positions", "2:4", "--shade", "cross-entropy")

    monkeypatch.delattr(loading, "load_model")
    (mine := tmp_path / "mine.html").write_text("mine")
    for arguments in [
        (TEXT, "--out", mine),
        (TEXT, "--parts"),
        (TEXT, "--shade", "red"),
        (TEXT, "--positions", "90:"),
        (TEXT, "--lens", mine),
        (TEXT * 200,),
    ]:
        with pytest.raises(InputError):
            invoke(*arguments)
    assert mine.read_text() == "mine"
