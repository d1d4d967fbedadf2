"""What `--dry-run` says of writing and offloading, mostly for Qwen3-8B's shape on pretend cards."""

import re

import pytest
from transformers import AutoConfig

from reslens.core.options import flag
from reslens.tasks.models.offloading import _BlockReader
from reslens.workflows.cluster import ray_session
from reslens.workflows.cluster.hardware import GIGABYTE, Card, Hardware, Node
from reslens.workflows.job.in_process import InProcess
from tests.here import job_here
from tests.methods.scripted import ALWAYS_THINKS, chat_tokenizer
from tests.tiny import save_tiny

SHAPE = {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 151_936,
}
TOKEN_BYTES = 36 * 2 * 8 * 128 * 2


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eight")
    AutoConfig.for_model("qwen3", dtype="bfloat16", **SHAPE).save_pretrained(folder / "model")
    chat_tokenizer(ALWAYS_THINKS).save_pretrained(folder / "model")
    rows = [f"what is {number} and the cat?,{number}" for number in range(2000)]
    (folder / "sums.csv").write_text("\n".join(["prompt,answer", *rows]))
    return ["run", "--model", folder / "model", "--dataset", folder / "sums.csv", "--dry-run"]


def test_an_8b_model_thinks_on_128_rows_or_more_that_fit_its_card(cli, words, monkeypatch):
    cards = tuple(Card(name, 80 * GIGABYTE, 79 * GIGABYTE) for name in "01")
    machine = Hardware({Node(32, 0, 2): 1}, {}, local=True, cards=cards)
    monkeypatch.setattr(ray_session, "local_hardware", lambda: machine)
    plan = cli(*words, "--chat", "--thinking", "--json").json()
    rows, length = plan["rows_at_once"], plan["tokens"] / plan["prompts"] + 1024
    assert rows >= 128 and rows * length * TOKEN_BYTES + 2 * plan["parameters"] < 79 * GIGABYTE
    assert (plan["replicas"], plan["replica_gpus"]) == (2, 1)
    assert plan["reply_tokens"] == {"planned": 1024, "most": 32_768}
    assert plan["shards"] % 2 == 0 and rows <= 2000 / plan["shards"] < 5 * rows


def test_a_plan_prints_the_rows_at_once_where_it_can_tell(cli, words):
    few = [*words, "--limit", 40]
    said = cli(*few, "--match", "text", "--gpu-memory", 80).out
    assert "about 512 rows at once" in said and "each with 1 GPU" in said
    assert (
        "1 row at once" in cli(*few, "--match", "text", "--gpu-memory", 80, "--shard-tokens", 1).out
    )
    assert "give --gpu-memory" in cli(*few, "--samples", 2, "--gpus-per-replica", 1).out
    assert "at once" not in cli(*few, "--gpu-memory", 80).out
    assert "may run to" not in said
    assert "1,024 tokens each, though one may run to 32,768" in cli(*few, "--thinking").out


@pytest.mark.parametrize("n_cards", [0, 1])
def test_a_model_that_does_not_fit_is_given_a_weight_memory_that_does(
    n_cards, cli, words, monkeypatch
):
    cards = (Card("0", 12 * GIGABYTE, 11 * GIGABYTE),) * n_cards
    machine = Hardware({Node(8, 16 * GIGABYTE, n_cards): 1}, {}, local=True, cards=cards)
    monkeypatch.setattr(ray_session, "local_hardware", lambda: machine)
    few = [*words, "--limit", 40]
    refused = cli(*(word for word in few if word != "--dry-run"))
    value = re.search(r"With --weight-memory (\S+) it fits", " ".join(refused.err.split()))[1]
    plan = cli(*few, "--weight-memory", value, "--json").json()
    assert refused.code == 1 and plan["problem"] is None
    if n_cards:  # it has the card to itself, however little it keeps
        assert cli(*few, "--weight-memory", 3, "--json").json()["replica_gpus"] == 1
    assert float(value) < plan["replica_memory"] / GIGABYTE < float(value) + 2


@pytest.mark.parametrize("options", [{}, {"match": "text", "max_new_tokens": 8}])
def test_a_plan_counts_the_passes_over_offloaded_weights(options, cli, tmp_path, monkeypatch):
    model, data = save_tiny(tmp_path / "model", "llama", eos_token_id=None), tmp_path / "sums.csv"
    data.write_text("\n".join(["prompt,answer", *(f"{n} and the cat,the" for n in range(100))]))
    options |= {"weight_memory": 0.00016, "work_memory": 2, "device": "cpu"}
    typed = [word for name, value in options.items() for word in (flag(name), value)]
    command = ["run", "--model", model, "--dataset", data, "--dry-run", *typed]
    planned = sum(cli(*command, "--json").json()["weight_passes"].values())
    assert f"about {planned} passes over the weights" in cli(*command).out

    job, reads, read = job_here(model, data, **options), [], _BlockReader.pre_forward

    def counted(hook, *args, **kwargs):
        reads.append(hook)
        return read(hook, *args, **kwargs)

    monkeypatch.setattr(_BlockReader, "pre_forward", counted)
    InProcess.load(job.model.files, job.options).collect(job, pytest.fail)
    assert reads.count(reads[0]) == pytest.approx(planned, rel=0.2)
