"""Runs on a real server, `transformers serve`, and on one that refuses or cuts off replies."""

import math
import os
import socket
import subprocess
import sys
import time

import pytest
import torch
import transformers
from packaging.version import Version
from transformers import AutoModelForCausalLM, AutoTokenizer

import reslens
from reslens.core.errors import InputError
from reslens.storage.database import Database
from reslens.storage.export_merge_delete import delete_run
from reslens.storage.replies import ServerReply, add_replies
from reslens.tasks.chat_api.client import ChatClient
from reslens.tasks.data.example import examples_of
from tests.chat_api.conftest import KEY, completion, failure, jsonl
from tests.here import job_here, run_here
from tests.stored import select
from tests.tiny import save_tiny

QUESTIONS = ["the capital of the country is", "every cloud has a", "what is it?"]
ROWS = [{"prompt": question, "answer": "city"} for question in QUESTIONS]


@pytest.fixture(scope="module")
def served(chat_model):
    """The options that name it."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = free.getsockname()
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", str(chat_model)]
    command += ["--host", address[0], "--port", str(address[1]), "--device", "cpu"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    log_file = chat_model.parent / "server.log"
    with (
        log_file.open("w") as log,
        subprocess.Popen(command, env=os.environ | offline, stderr=log) as process,
    ):
        try:
            while not _listens(address):
                assert process.poll() is None, log_file.read_text()
                time.sleep(0.2)
            yield {"server": "http://{}:{}/v1".format(*address), "server_model": str(chat_model)}
        finally:
            process.terminate()


def _listens(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) == 0


def column(result, names, view="predictions"):
    return select(
        result.db,
        f"SELECT {names} FROM {view} WHERE run_id = '{result.run_id}' ORDER BY example_id",
    )


def cross_entropy(model, prompt_ids, answer_ids):
    ids = torch.tensor([prompt_ids + answer_ids])
    logits = model(ids).logits[0, len(prompt_ids) - 1 : -1]
    return torch.nn.functional.cross_entropy(
        logits, torch.tensor(answer_ids), reduction="sum"
    ).item()


@pytest.mark.slow
def test_a_server_writes_and_any_model_reads(
    served, chat_model, stand_in, tmp_path, monkeypatch, undrawn
):
    data, db = jsonl(tmp_path / "q.jsonl", ROWS), tmp_path / "r.duckdb"
    options = served | {"max_new_tokens": 6, "samples": 3}
    first = run_here(chat_model, data, db, **options)

    model, tokenizer = (
        kind.from_pretrained(chat_model) for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    greedy = []
    for question in QUESTIONS:
        turns = [{"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**prompt, max_new_tokens=6, do_sample=False)[
            0, prompt["input_ids"].shape[1] :
        ]
        greedy.append(tokenizer.decode(ids, skip_special_tokens=True))
    assert column(first, "emitted, finish_reason") == [(text, "length") for text in greedy]
    samples = column(first, "example_id, sample, text", "samples")
    assert len({text for *_, text in samples}) == 9

    rows = [row | {"said": text} for row, text in zip(ROWS, greedy, strict=True)]
    given = run_here(
        chat_model, jsonl(tmp_path / "g.jsonl", rows), db, response_column="said", chat=True
    )
    scores = "cross_entropy, prompt_tokens"
    assert column(first, scores) == [pytest.approx(row, abs=1e-4) for row in column(given, scores)]

    monkeypatch.setattr(ChatClient, "__init__", lambda *_: pytest.fail("the server was asked"))
    second = run_here(stand_in, data, db, server_concurrency=1, **options)
    assert column(second, "emitted") == [(text,) for text in greedy]
    assert sorted(column(second, "example_id, sample, text", "samples")) == sorted(samples)


@pytest.mark.slow
def test_a_real_servers_rejections_are_told_apart(served, stand_in, tmp_path, undrawn):
    long_reader = save_tiny(tmp_path / "long", max_position_embeddings=2048)
    data = jsonl(tmp_path / "q.jsonl", [*ROWS, {"prompt": "@" * 600, "answer": "city"}])
    db = tmp_path / "r.duckdb"
    with pytest.raises(InputError, match="requested 'other'"):
        run_here(long_reader, data, db, **served | {"server_model": "other"})
    if Version(transformers.__version__) < Version("5.27"):
        pytest.skip("this `transformers serve` rejects no prompt for its length")
    result = run_here(long_reader, data, db, max_new_tokens=2, **served)
    assert result.summary["skip_reasons"] == {"the server fails on it": 1}


@pytest.mark.slow
def test_a_real_judge_that_talks_nonsense_labels_nothing(
    served, stand_in, tmp_path, undrawn, monkeypatch
):
    for limit in ("_MAX_TOKENS", "_MOST_THINKING_TOKENS"):
        monkeypatch.setattr(f"reslens.tasks.grading.judge.{limit}", 3)
    data = jsonl(tmp_path / "q.jsonl", [row | {"said": "a city"} for row in ROWS])
    judge = {"match": "judge", "judge_model": served["server_model"], "server": served["server"]}
    result = run_here(stand_in, data, tmp_path / "r.duckdb", response_column="said", **judge)
    assert column(result, "correct") == [(None,)] * 3
    assert "3 of 3 verdicts" in result.summary["warnings"][0]
    assert select(result.db, "SELECT count(*) FROM stored_replies") == [(4,)]  # with the trial


def test_the_server_is_sent_what_a_replica_would_read(
    faulty, chat_model, stand_in, tmp_path, undrawn
):
    server = faulty(lambda body: completion("a city"))
    rows = [row | {"passage": f"Passage {index}."} for index, row in enumerate(ROWS)]
    rows.append(rows[0] | {"prompt": "@" * 600})  # past the reading model's context length
    data = jsonl(tmp_path / "q.jsonl", rows)
    options = {"context_column": "passage", "template": "Q: {prompt}", "shots": 1}
    options |= {"server": server.url, "server_model": "writer"}
    result = run_here(chat_model, data, tmp_path / "r.duckdb", system="Be brief.", **options)
    assert sorted(server.questions) == [f"Passage {n}.\n\nQ: {QUESTIONS[n]}" for n in (1, 2)]
    assert [tuple(turn.values()) for turn in server.bodies[0]["messages"][:-1]] == [
        ("system", "Be brief."),
        ("user", f"Passage 0.\n\nQ: {QUESTIONS[0]}"),
        ("assistant", "city"),
    ]
    assert column(result, "correct") == [(True,)] * 2

    example = examples_of(job_here(stand_in, data, **options).data.table)[1]
    with_template, without = (
        job_here(model, data, **options).encoder for model in (chat_model, stand_in)
    )
    assert with_template.conversation(example) == without.conversation(example)


def test_a_tool_call_is_sent_as_the_api_spells_it(faulty, chat_model, tmp_path, undrawn):
    server = faulty(lambda body: completion("a city"))
    call = {"id": "c1", "type": "function", "function": {"name": "find", "arguments": '{"n": 1}'}}
    messages = [
        {"role": "user", "content": "what is it?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "city", "tool_call_id": "c1"},
    ]
    data = jsonl(tmp_path / "q.jsonl", [{"messages": messages, "answer": "city"}])
    options = {"server": server.url, "server_model": "writer", "messages_column": "messages"}
    run_here(chat_model, data, tmp_path / "r.duckdb", **options)
    assert server.bodies[0]["messages"] == messages


def test_refusals_and_thoughts_are_recorded_and_the_key_is_not(faulty, stand_in, tmp_path, caplog):
    responses = {
        "plain": completion("a city"),
        "thinks": completion("a river", reasoning="a city?"),
        "cut": completion("a ci", "length"),
        "cut thinking": completion(None, "length", reasoning_content="a city, or"),
        "hides thinking": completion(None, "length"),
        "declines": completion(None, refusal="I cannot."),
        "filtered": completion(None, "content_filter"),
        "rejected": failure(400, code="content_filter"),
        "long": failure(400, f"Past the context length, {KEY}"),
    }
    server = faulty(lambda body: responses[body["messages"][0]["content"]])
    data = jsonl(tmp_path / "q.jsonl", [{"prompt": name, "answer": "city"} for name in responses])
    options = {"server": server.url, "server_model": "the-writer", "samples": 1}
    result = run_here(stand_in, data, tmp_path / "out" / "r.duckdb", **options)
    assert column(result, "emitted, thinking, finish_reason, correct") == [
        ("a city", None, "end", True),
        ("a river", "a city?", "end", False),
        ("a ci", None, "length", False),
        ("I cannot.", None, "refused", False),
        ("", None, "refused", False),
        ("", None, "refused", False),
    ]
    warnings = " ".join(result.summary["warnings"])
    for expected in ("1 of 6 replies were cut off", "refused 3 of 6", "Every sample repeats"):
        assert expected in warnings
    page = result.report.read_text("utf-8")
    assert f"the-writer, at {server.url}, wrote the replies, and stand-in read them" in page
    files = [path for path in result.db.parent.rglob("*") if path.is_file()]
    assert not any(KEY.encode() in path.read_bytes() for path in files)
    cut, hidden, long = (reason for (reason,) in column(result, "reason", "skipped"))
    assert cut == hidden and "still thinking, which needs --thinking" in cut
    assert long == "the server fails on it: Past the context length, [the key] (400)"

    n_requests = len(server.bodies)
    caplog.clear()
    assert run_here(stand_in, data, result.db, **options).reused
    assert (len(server.bodies), caplog.text) == (n_requests, "")


def test_thinking_is_the_users_choice_and_samples_are_not_truncated(
    faulty, stand_in, tmp_path, undrawn
):
    def qwen_on_vllm(body):
        thinks = body.get("chat_template_kwargs", {}).get("enable_thinking", True)
        if thinks and body["messages"][0]["content"] == "q 0":
            return completion(None, "length", reasoning="Well")
        return completion("a city")

    server, db = faulty(qwen_on_vllm), tmp_path / "r.duckdb"
    rows = [{"prompt": f"q {n}", "answer": "city"} for n in range(11)]
    options = {"server": server.url, "server_model": "qwen", "max_new_tokens": 9}
    result = run_here(stand_in, rows, db, samples=1, **options)
    assert column(result, "correct") == [(True,)] * 11
    assert {body["reasoning_effort"] for body in server.bodies} == {"none"}
    limits = {(b["top_p"], b["top_k"], b["min_p"]) for b in server.bodies if b["temperature"]}
    assert limits == {(1, -1, 0)}

    result = run_here(stand_in, rows, db, thinking=True, **options)
    assert "1 of them while thinking" in result.summary["warnings"][0]


@pytest.mark.parametrize("window", [100_000, 8192])
def test_a_long_reply_is_neither_cut_off_nor_left_out(window, faulty, stand_in, tmp_path, undrawn):
    thought_lengths = {"easy": 3, "hard": 5000, "too hard": 6000}

    def reasoner(body):
        question, limit = body["messages"][0]["content"], body.get("max_tokens", window)
        if limit > window:
            return failure(400, "max_tokens is too large")
        if limit < thought_lengths[question]:
            return completion(None, "length", reasoning="so " * limit)
        answer = "a river" if question == "too hard" else "a city"
        return completion(answer, reasoning="so " * thought_lengths[question])

    server, db = faulty(reasoner), tmp_path / "r.duckdb"
    rows = [{"prompt": question, "answer": "city"} for question in thought_lengths]
    options = {"server": server.url, "server_model": "writer", "thinking": True}
    result = run_here(stand_in, rows, db, server_concurrency=1, **options)
    assert column(result, "emitted, correct, cross_entropy IS NULL, length(thinking)") == [
        ("a city", True, False, 8),
        ("a city", True, True, 14_999),
        ("a river", False, True, 17_999),
    ]
    assert "2 of 3 replies are past" in result.summary["warnings"][0]
    assert ["max_tokens" in body for body in server.bodies[-3:]] == [window > 32_768] * 3

    with pytest.raises(InputError, match="max_tokens is too large"):  # the user's is not dropped
        run_here(stand_in, rows, db, max_new_tokens=window + 1, **options)


def test_a_judge_that_is_cut_off_while_thinking_gets_more_tokens(
    faulty, stand_in, tmp_path, undrawn
):
    def judge(body):
        if "town" in body["messages"][0]["content"] and body["max_tokens"] < 3000:
            return completion("No, wait. A town may be", "length")
        return completion("Yes")

    server = faulty(judge)
    rows = [ROWS[0] | {"said": said} for said in ("a city", "a large town")]
    options = {"match": "judge", "judge_model": "j", "judge_server": server.url}
    result = run_here(stand_in, rows, tmp_path / "r.duckdb", response_column="said", **options)
    assert column(result, "correct") == [(True,), (True,)]
    assert [body["max_tokens"] for body in server.bodies] == [1024, 1024, 1024, 32_768]


def test_replies_are_deleted_with_the_last_run_that_uses_them(faulty, stand_in, tmp_path, undrawn):
    server, database = faulty(lambda body: completion("yes")), Database(tmp_path / "r.duckdb")
    options = {"server": server.url, "server_model": "writer"}
    everything = run_here(stand_in, ROWS, database.path, **options)
    first_row = run_here(stand_in, ROWS[:1], database.path, **options)
    judged = reslens.grade(first_row, match="judge", judge_model="j", judge_server=server.url)
    with database.writing() as connection:  # as format 3 stored them, without their uses
        add_replies(connection, server.url, "writer", {"old": ServerReply("a", "end")})
        add_replies(connection, server.url, "gone", {"unused": ServerReply("a", "end")})

    def models_after_deleting(result):
        delete_run(database, result.run_id)
        return sorted(model for (model,) in select(result.db, "SELECT model FROM stored_replies"))

    assert models_after_deleting(everything) == ["j", "writer", "writer"]
    assert models_after_deleting(judged) == ["writer", "writer"]
    assert models_after_deleting(first_row) == []
    server.respond = lambda body: completion("a city")
    assert column(run_here(stand_in, ROWS, database.path, **options), "correct") == [(True,)] * 3


def test_samples_are_weighed_by_the_reader_and_counted(faulty, stand_in, tmp_path, undrawn):
    said = [("a city", "the cat"), ("a city", None), ("the river", "the dog"), ("@" * 600, None)]
    responses = [completion(text, reasoning=thought) for text, thought in said]
    server = faulty(lambda body: responses.pop(0))
    options = {"server": server.url, "server_model": "writer", "server_concurrency": 1}
    data = jsonl(tmp_path / "q.jsonl", ROWS[:1])
    result = run_here(
        stand_in, data, tmp_path / "r.duckdb", samples=3, sample_temperature=0.7, **options
    )
    assert [body["temperature"] for body in server.bodies] == [0, 0.7, 0.7, 0.7]

    model, tokenizer = (
        kind.from_pretrained(stand_in) for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    prompts = [f"<s>{QUESTIONS[0]}", f"<s>{QUESTIONS[0]} <think>\nthe dog\n</think>\n\n"]
    expected = [
        cross_entropy(model, tokenizer.encode(prompt), tokenizer.encode(text))
        for prompt, text in zip(prompts, [" a city", "the river"], strict=True)
    ]
    samples = sorted(column(result, "text, agrees, sequence_cross_entropy", "samples"))
    assert [row[:2] for row in samples] == [("a city", True), ("the river", False)]
    assert [row[2] for row in samples] == pytest.approx(expected, abs=1e-3)
    assert dict(column(result, "signal, value", "scores"))["semantic_entropy"] == pytest.approx(
        math.log(2)
    )


def test_what_cannot_go_with_a_server_is_refused(stand_in, tmp_path, monkeypatch):
    server = {"server": "http://127.0.0.1:1/v1", "server_model": "writer"}
    data = jsonl(tmp_path / "q.jsonl", [row | {"said": "a", "ok": True} for row in ROWS])
    with pytest.raises(InputError, match="--response-column does not go"):
        job_here(stand_in, data, response_column="said", **server)
    judge = {"match": "judge", "judge_model": "m", "server": server["server"]}
    with pytest.raises(InputError, match="would both say"):
        job_here(stand_in, data, response_column="said", label_column="ok", **judge)
    monkeypatch.setitem(sys.modules, "openai", None)
    for options in (server, judge):
        with pytest.raises(InputError, match=r"reslens\[openai\]"):
            job_here(stand_in, data, **options)
