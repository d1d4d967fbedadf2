"""A server's faults, and what is kept of its replies."""

import logging
import socket
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from reslens.core.errors import InputError, ReslensError
from reslens.core.option_parsing import parse_options
from reslens.core.progress import Progress
from reslens.storage.database import Database
from reslens.storage.export_merge_delete import merge_runs
from reslens.tasks.chat_api.asking import ReplyStore, replies_to
from reslens.tasks.chat_api.server import ChatRequest, Server
from tests.chat_api.conftest import KEY, completion, failure
from tests.stored import select


def ask(url, questions, database=None, concurrency=2, **asked):
    requests = [ChatRequest([{"role": "user", "content": text}], 9, **asked) for text in questions]
    store = ReplyStore(database, "run") if database else None
    return replies_to(requests, Server(url, "writer", concurrency), store, Progress())


def question_of(body):
    return body["messages"][-1]["content"]


def echo(body):
    return completion(body["messages"][-1]["content"].upper())


def prepared(path):
    database = Database(path)
    database.prepare()
    return database


def test_requests_in_flight_are_bounded_and_replies_keep_their_order(faulty):
    in_flight, counts, together = [], [], threading.Barrier(3, timeout=30)

    def respond(body):
        in_flight.append(body)
        together.wait()
        time.sleep(0.02)  # for a fourth to arrive, if it could
        counts.append(len(in_flight))
        in_flight.remove(body)
        return echo(body)

    server = faulty(respond)
    replies = ask(server.url, "abcdefghia", concurrency=3)
    assert "".join(reply.text for reply in replies) == "ABCDEFGHIA"
    assert (max(counts), len(server.bodies), set(server.keys)) == (3, 9, {KEY})


def test_passing_faults_are_retried(faulty):
    dropped_connection = (None, None, None)
    faults = [dropped_connection, failure(429), failure(503), completion("", "abort")]
    server = faulty(lambda body: faults.pop(0) if faults else echo(body))
    assert ask(server.url, "a") == [("A", "end")]
    assert len(server.bodies) == 5


def test_what_arrived_before_a_fault_is_not_asked_for_again(faulty, tmp_path):
    database = prepared(tmp_path / "r.duckdb")
    server = faulty(lambda body: failure(502) if len(server.bodies) > 2 else echo(body))
    with pytest.raises(ReslensError, match="keeps failing") as raised:
        ask(server.url, "abcde", database, concurrency=1)
    assert raised.value.exit_code == 1

    server.respond, server.bodies = echo, []
    assert [reply.text for reply in ask(server.url, "abcde", database)] == list("ABCDE")
    assert sorted(server.questions) == list("cde")

    merged = prepared(tmp_path / "merged.duckdb")
    merge_runs(merged, database)
    merge_runs(merged, database)
    assert select(merged.path, "SELECT count(*) FROM stored_replies") == [(5,)]
    server.respond = lambda body: failure(401)
    assert ask(server.url.removesuffix("/v1"), "e", merged) == [("E", "end")]
    assert ask(faulty(lambda body: completion("other")).url, "e", merged) == [("other", "end")]


def test_a_reply_is_stored_before_the_next_is_asked_for(faulty, tmp_path):
    database, stored = prepared(tmp_path / "r.duckdb"), []

    def respond(body):
        stored.extend(select(database.path, "SELECT count(*) FROM stored_replies")[0])
        return echo(body)

    ask(faulty(respond).url, "abc", database, concurrency=1)
    assert stored == [0, 1, 2]


def test_two_runs_at_once_pay_once(faulty, tmp_path):
    database, server = prepared(tmp_path / "r.duckdb"), faulty(echo)
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: ask(server.url, "abcd", database), range(2))
    assert first == second and len(server.bodies) == 4


@pytest.mark.parametrize(
    ("response", "message", "exit_code"),
    [
        (failure(401, f"Incorrect key: {KEY[:12]}***"), "refuses the key in OPENAI_API_KEY", 2),
        (failure(403, f"{KEY} may not"), "denies access.*may not", 2),
        (failure(404, "No such model"), "check the model's name.*No such model", 2),
        (failure(400, "x" * 290 + KEY), "rejects the request for '[ab]'", 2),
        ((422, {"detail": [{"input": "on moderation"}]}, {}), "rejects the request", 2),
        ((200, f"<html>Bearer {KEY}", {}), "sent no chat completion", 1),
        ((200, {"choices": []}, {}), "sent no chat completion", 1),
        (completion("Par", "abort"), "broke off", 1),
    ],
)
def test_a_lasting_fault_stops_at_once_and_shows_no_key(
    faulty, caplog, response, message, exit_code
):
    caplog.set_level(logging.INFO)
    server = faulty(lambda body: response)
    with pytest.raises(ReslensError, match=message) as raised:
        ask(server.url, "abcdefghijklmnop")
    assert raised.value.exit_code == exit_code and len(set(server.questions)) <= 5
    assert KEY[:8] not in "".join(traceback.format_exception(raised.value)) + caplog.text


@pytest.mark.parametrize(
    "response",
    [
        failure(400, "Could not finish the message because max_tokens was reached"),
        failure(400, "The decoder prompt (length 9) is longer than the maximum model length"),
        failure(429, "Request too large"),
        failure(500, "Failed to parse input at pos 3"),
        failure(403, "Words that no server has used yet"),
    ],
)
@pytest.mark.parametrize(("bad", "concurrency"), [("a", 1), ("f", 8), ("abce", 2)])
def test_a_prompt_that_fails_while_others_succeed_gets_the_servers_reason(
    faulty, response, bad, concurrency
):
    server = faulty(lambda body: response if question_of(body) in bad else echo(body))
    status, said = response[0], response[1]["error"]["message"]
    unanswered = (f"the server fails on it: {said} ({status})", "unanswered")
    expected = [unanswered if text in bad else (text.upper(), "end") for text in "abcdef"]
    assert ask(server.url, "abcdef", concurrency=concurrency) == expected


def test_a_bad_prompt_that_is_all_that_is_left_is_told_by_a_stored_one(faulty, tmp_path):
    database = prepared(tmp_path / "r.duckdb")
    server = faulty(lambda body: failure(400) if question_of(body) == "b" else echo(body))
    for _ in range(2):
        assert [reply[1] for reply in ask(server.url, "ab", database)] == ["end", "unanswered"]
    server.respond = echo
    assert ask(server.url, "b", database) == [("B", "end")]


@pytest.mark.parametrize("n_failures", range(9, 30, 4))
def test_an_outage_of_any_length_costs_no_prompt(faulty, n_failures):
    server = faulty(
        lambda body: failure(503) if 0 < len(server.bodies) - 1 <= n_failures else echo(body)
    )
    with suppress(ReslensError):
        assert ask(server.url, "abcd", concurrency=1) == [(text, "end") for text in "ABCD"]


def test_a_temperature_that_no_prompt_succeeds_at_stops_the_run(faulty):
    server = faulty(lambda body: failure(400, "too hot") if body["temperature"] else echo(body))
    turns = [[{"role": "user", "content": text}] for text in "abc"]
    requests = [ChatRequest(asked, 9, temperature) for asked in turns for temperature in (0, 3)]
    with pytest.raises(InputError, match="too hot"):
        replies_to(requests, Server(server.url, "writer", 2), None, Progress())


@pytest.mark.parametrize("unknown", [{"top_k"}, {"top_k", "min_p", "top_p"}, set()])
def test_only_the_parameters_that_a_server_rejects_are_left_out(faulty, unknown):
    optional = {"top_p": 1, "top_k": -1, "min_p": 0}
    rejected = []

    def respond(body):
        if unknown & body.keys() or question_of(body) == "a":
            rejected.append(question_of(body))
            return failure(422)
        return completion(" ".join(sorted(optional.keys() & body.keys())))

    server = faulty(respond)
    bad, *replies = ask(server.url, "abcdefgh", optional=optional)
    assert bad.finish_reason == "unanswered"
    assert {reply.text for reply in replies} == {" ".join(sorted(optional.keys() - unknown))}
    assert "h" not in rejected  # by then, what the server rejects is known


@pytest.mark.parametrize(("window", "kept"), [(2048, 2048), (4096, 2050), (300, 152)])
def test_a_prompt_that_the_server_cuts_is_unanswered(faulty, window, kept):
    """Ollama keeps all of its window, or half. Here a word has two tokens."""

    def respond(body):
        n_tokens = 2 * len(question_of(body).split())
        status, content, headers = completion("yes")
        usage = {"prompt_tokens": kept if n_tokens > window else n_tokens}
        return status, content | {"usage": usage}, headers

    lengths = [40, kept // 2 - 20, window // 2 - 10, window // 2 + 9, 3 * window]
    replies = ask(faulty(respond).url, ["word " * length for length in lengths])
    cut = (f"too long for the server: it read only {kept:,} tokens of the prompt", "unanswered")
    assert replies == [("yes", "end")] * 3 + [cut] * 2


def test_a_key_that_is_no_header_is_not_quoted(faulty, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"{KEY}\nmore")
    with pytest.raises(InputError, match=r"^OPENAI_API_KEY holds a character that no key has$"):
        ask(faulty(echo).url, "a")


def test_no_other_address_is_contacted(faulty, monkeypatch):
    other = faulty(echo)
    for name in ("OPENAI_BASE_URL", "HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"):
        monkeypatch.setenv(name, other.url.removesuffix("/v1"))
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    server = faulty(
        lambda body: failure(307, headers={"location": f"{other.url}/chat/completions"})
    )
    with pytest.raises(InputError, match=f"redirects to {other.url}"):
        ask(server.url, "a")
    assert (len(server.bodies), other.bodies) == (1, [])


def test_an_address_where_nothing_listens_is_not_retried():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="cannot reach"):
            ask(f"http://127.0.0.1:{unused.getsockname()[1]}/v1", "a")


def test_a_reasoning_model_gets_the_parameters_that_it_takes(faulty, caplog):
    def respond(body):
        for name, code in (("max_tokens", "parameter"), ("temperature", "value")):
            if name in body:
                return failure(400, param=name, code=f"unsupported_{code}")
        return completion(str(body["max_completion_tokens"]))

    assert ask(faulty(respond).url, "abc") == [("9", "end")] * 3
    assert caplog.text.count("takes no temperature") == 1


def test_half_of_a_surrogate_pair_is_no_fault(faulty, tmp_path):
    server = faulty(lambda body: completion("Yes \ud83d", "length"))
    assert ask(server.url, "a", prepared(tmp_path / "r.duckdb")) == [("Yes ?", "length")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"server": f"http://me:{KEY}@localhost/v1"}, "takes no password"),
        ({"server": f"http://localhost/v1?key={KEY}"}, "takes no password"),
        ({"server": "localhost:8000"}, "is a URL such as"),
        ({"server": "http://localhost:port"}, "is a URL such as"),
        ({"server": "http://localhost"}, "--server goes with --server-model"),
        ({"server_model": "m"}, "--server-model goes with --server"),
        ({"server_concurrency": 3}, "goes with --server"),
        ({"server_concurrency": 0}, "greater than or equal to 1"),
        ({"judge_model": "m"}, "goes with --match judge"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(InputError, match=message) as raised:
        parse_options(**options)
    assert KEY not in str(raised.value)
