"""What `run` and `generate` do without Ray: refuse, plan, and generate one text."""

import shlex
from pathlib import Path

import pytest
from transformers import AutoConfig

import reslens
from tests.stored import select
from tests.tiny import save_tiny, tiny_tokenizer

DB = "results/results.duckdb"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        (["--model", "./nowhere"], 2, "no such model folder"),
        (["--model", "nobody/nothing"], 1, "not in the local cache"),
        (["--model", "bert"], 2, "it is an encoder"),
        (["--dataset", "missing.csv"], 2, "no such file"),
        (["--dataset", "broken.csv"], 2, "line 3"),
        (["--db", "broken.csv/results.duckdb"], 2, "cannot write the database"),
        (["--db", "."], 2, "is a folder"),
        (["--dtype", "int8"], 2, "--dtype int8"),
        (["--match", "fuzzy"], 2, "--match fuzzy"),
        (["--template", "{question}"], 2, "{question}"),
        (["--chat"], 2, "has none"),
        (["--match", "text", "--max-new-tokens", "100000"], 2, "--max-new-tokens 100000"),
        (["--extract", "("], 2, "--extract ("),
        (["--lens", "missing"], 2, "no such lens"),
        (["--workers", "4:2"], 2, "--workers 4:2"),
        (["--workers", "5000"], 1, "this machine has room for"),
        (["--device", "cpu", "--work-memory", "100000000"], 1, "of memory"),
        (["--address", "http://127.0.0.1:8265"], 2, "ray job submit"),
        (["--address", "ray://head:10001"], 2, "ray start --address=head:6379"),
        (["--detector", "missing.json"], 2, "missing.json"),
    ],
)
def test_what_cannot_work_is_refused_in_a_line_before_ray_starts(
    cli, model, words, code, cause, monkeypatch
):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    AutoConfig.for_model("bert").save_pretrained("bert")
    Path("broken.csv").write_text("prompt,answer\na,b\nSalt, pepper and,vinegar\n")
    done = cli("run", "--model", model, "--dataset", "idioms", *words)
    assert (done.code, done.out) == (code, "")
    assert done.err.splitlines()[-1].startswith("error: ") and cause in done.err
    assert len(done.err.splitlines()) <= 2


def test_an_unknown_keyword_is_refused_from_python(model):
    with pytest.raises(reslens.InputError, match="no option 'lmit'"):
        reslens.run(model, "idioms", lmit=3)


def test_a_dry_run_plans_a_70b_model_from_its_config_and_writes_nothing(cli):
    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
    shape |= {"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 128256}
    AutoConfig.for_model("llama", dtype="bfloat16", **shape).save_pretrained("big")
    tiny_tokenizer().save_pretrained("big")
    words = ["run", "--model", "big", "--dataset", "idioms", "--limit", 10, "--dry-run"]
    plan = cli(*words, "--gpu-memory", 48, "--json").json()
    assert (plan["parameters"], plan["dtype"]) == (70_553_706_496, "bfloat16")
    assert (plan["replica_gpus"], plan["prompts"], plan["rows"]) == (4, 10, 810)
    assert "4 GPUs" in cli(*words, "--gpu-memory", 48).out
    assert not Path("results").exists()


def test_the_same_weights_and_table_are_the_same_run_under_any_name(cli, model, tmp_path):
    def run_id(model, *words):
        return cli("run", "--model", model, "--dry-run", "--json", *words).json()["run_id"]

    Path("a.csv").write_text("prompt,answer\nthe cat,sat\n")
    Path("b.jsonl").write_text('{"question": "the cat", "answer": "sat"}\n')
    first, copy = run_id(model, "--dataset", "a.csv"), save_tiny(tmp_path / "copy")
    assert run_id(copy, "--dataset", "b.jsonl", "--workers", 1, "--shard-tokens", 5) == first
    assert run_id(copy, "--dataset", "a.csv", "--no-bos") != first
    assert run_id(save_tiny(copy, seed=1), "--dataset", "a.csv") != first


def test_a_generation_is_plain_in_a_pipe_and_stored_with_its_report(cli, model):
    done = cli("generate", "\x1b[2J[bold]", "--text", "東京 🙂 $x$", "--model", model)
    assert (done.code, done.out) == (0, "\\x1b[2J[bold]東京 🙂 $x$\n")
    assert "least certain" in done.err and "\x1b" not in done.err
    ((run_id, text),) = select(
        DB, "SELECT run_id, string_agg(token, '' ORDER BY position) FROM tokens GROUP BY 1"
    )
    assert text == "東京 🙂 $x$"
    assert Path(f"results/{run_id}/token_cross_entropy.png").exists()


@pytest.mark.parametrize("no_colour", ["", "1"])
def test_a_terminal_gets_colours_and_a_legend_unless_told_not_to(
    cli, model, monkeypatch, no_colour
):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.setenv("NO_COLOR", no_colour)
    done = cli("generate", "the cat", "--model", model, "--max-new-tokens", 3)
    assert ("\x1b[" in done.out, "probability:" in done.out) == (not no_colour,) * 2


def test_the_recorded_command_repeats_a_sampled_generation(cli, model):
    words = ["--model", model, "--temperature", 0.7, "--max-new-tokens", 5, "--no-bos", "--json"]
    first = cli("generate", "--template", r"Q:\n{prompt} \\n", *words, "--", "-it's").json()
    ((command, template),) = select(DB, "SELECT command, settings->>'template' FROM runs")
    assert template == "Q:\n{prompt} \\n"
    again = cli("generate", "--json", *shlex.split(command)[2:]).json()
    assert (again["run_id"], again["text"]) == (first["run_id"], first["text"])
    assert select(DB, "SELECT count(*) FROM tokens") == [(len(first["tokens"]),)]


@pytest.mark.parametrize(
    "words", [[], ["x", "--dataset", "idioms"], ["x", "--workers", "2"], [" "], ["\udcff"]]
)
def test_generate_refuses_what_does_not_go_together(cli, model, words):
    done = cli("generate", "--model", model, *words)
    assert done.code == 2 and done.err.startswith("error: ")


def test_a_dry_run_shows_the_columns_and_the_first_example_as_the_model_sees_it(cli, model):
    Path("a.csv").write_text("question,response\nthe cat,sat\nthe dog,ran\n")
    words = ["--dataset", "a.csv", "--template", r"Q: {question}\nA:", "--shots", 1, "--dry-run"]
    done = cli("run", "--model", model, *words)
    seen = [line.partition("| ")[2] for line in done.out.splitlines() if "| " in line]
    assert seen == ["<s>Q: the cat", "A: sat", "", "Q: the dog", "A:"]
    assert "expected  ' ran'" in done.out and "answer from column 'response'" in done.out
    assert "--response-column" in done.err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["run", "--template", "{prompt} {options[2]}"], "{options[2]} is not in any row"),
        (["run", "--shots", "5"], "has only 1 rows"),
        (["generate", "--text", "{answer}"], "--response-column"),
    ],
)
def test_what_cannot_be_filled_is_refused_by_name(cli, model, words, cause):
    Path("a.json").write_text('[{"prompt": "the cat", "answer": "sat", "options": ["a"]}]')
    done = cli(*words, "--model", model, "--dataset", "a.json")
    assert done.code == 2 and cause in done.err
