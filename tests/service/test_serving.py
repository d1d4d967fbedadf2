"""`reslens serve`, through real HTTP on loopback."""

import http.client
import json
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict

import pytest

import reslens
from reslens.tasks.prompts.sharding import OUT_OF_MEMORY
from reslens.workflows.service import application
from reslens.workflows.service.application import (
    MAX_BODY_BYTES,
    make_application,
    reserve,
    server_of,
)
from reslens.workflows.service.batching import Batcher, trial_row
from reslens.workflows.service.verifier import Verification
from tests.context_detector import fitted, marked_rows, request_of
from tests.service.client import KEY, ask, port_of
from tests.workflows.harness import RESLENS, Command, until

BODIES = [request_of(row) | {"columns": {"topic": row["topic"]}} for row in marked_rows(8, seed=2)]
CHECKED = Verification(0.5, None, [])


@contextmanager
def serving(check, **options):
    batcher = check if isinstance(check, Batcher) else Batcher(check, {"response": "trial"})
    with reserve("127.0.0.1", 0) as reserved:
        reserved.listen()
        server = server_of(make_application(batcher, KEY, **options))
        thread = threading.Thread(target=server.run, args=([reserved],))
        thread.start()
        try:
            yield reserved.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def verifier():
    return reslens.Verifier(fitted().detector)


@pytest.fixture(scope="module")
def port(verifier):
    with serving(verifier.outcomes) as port:
        yield port


def test_sixteen_clients_at_once_get_what_one_gets(verifier, port):
    too_long = BODIES[0] | {"context": "the cat " * 600}
    with ThreadPoolExecutor(17) as clients:
        *replies, refused = clients.map(lambda body: ask(port, body), [*BODIES, too_long])
    assert refused.status == 422 and "context length of 512" in refused.body["detail"]
    for body, reply in zip(BODIES, replies, strict=True):
        alone = verifier.verify(
            body["response"], body["context"], body["question"], **body["columns"]
        )
        expected = asdict(alone)
        sentences = [pytest.approx(sentence, abs=1e-4) for sentence in expected.pop("sentences")]
        assert reply.body.pop("sentences") == sentences
        assert reply.body == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 422, "the body: Invalid JSON"),
        (b"[" * 5000, 422, "the body: Invalid JSON"),
        (b'{"response": "\\ud800"}', 422, "Invalid JSON"),
        ({"context": "a"}, 422, "response: Field required"),
        (BODIES[0] | {"passages": "a"}, 422, "passages: Extra inputs"),
        (BODIES[0] | {"context": 3}, 422, "context: Input should be"),
        (BODIES[0] | {"response": ""}, 422, "not empty"),
        ([b" " * 2**16] * 17, 413, "over 1,048,576 bytes"),  # in chunks, with no length
    ],
)
def test_a_bad_body_gets_its_cause(port, body, status, cause):
    reply = ask(port, body)
    assert reply.status == status and cause in reply.body["detail"]


def test_a_body_that_is_announced_too_large_is_refused_unread(port):
    assert ask(port, b"", **{"Content-Length": str(MAX_BODY_BYTES + 1)}).status == 413


def test_only_health_needs_no_key(port):
    assert ask(port, None, path="/health", Authorization="").status == 200
    for header in ("", "Bearer", "Bearer wrong", f"Basic {KEY}", "Bearer é"):
        assert ask(port, BODIES[0], Authorization=header).status == 401


def test_waiting_requests_share_a_batch_and_a_full_queue_says_when_to_retry(caplog):
    batches, may_go_on = [], threading.Event()

    def check(rows):
        batches.append([row["response"] for row in rows])
        may_go_on.wait()
        if "secret" in batches[-1]:
            raise ValueError(batches[-1])
        return [CHECKED] * len(rows)

    with serving(check, queue=4) as port, ThreadPoolExecutor(4) as clients:
        try:
            first = clients.submit(ask, port, {"response": "first"})
            until(lambda: batches, "the first batch")
            texts = ["a", "secret", "b"]
            waiting = [clients.submit(ask_until_accepted, port, text) for text in texts]
            until(lambda: ask(port, b"").status == 503, "a full queue")
            assert ask(port, b"").headers["Retry-After"] == "2"
        finally:
            may_go_on.set()
        assert [reply.result().status for reply in (first, *waiting)] == [200, 200, 500, 200]
    assert sorted(batches[1]) == sorted(texts)
    assert "ValueError" in caplog.text and "secret" not in caplog.text


def ask_until_accepted(port, response):
    while (reply := ask(port, {"response": response})).status == 503:
        pass
    return reply


def test_a_request_whose_client_has_gone_is_dropped():
    checked, may_go_on = [], threading.Event()

    def check(rows):
        checked.extend(row["response"] for row in rows)
        may_go_on.wait()
        return [CHECKED] * len(rows)

    def has_room():
        return ask(port, b"").status != 503

    batcher = Batcher(check, {"response": "trial"})
    with serving(batcher, queue=4) as port, ThreadPoolExecutor(1) as clients:
        try:
            first = clients.submit(ask, port, {"response": "first"})
            until(lambda: checked, "the first batch")
            leaving = [http.client.HTTPConnection("127.0.0.1", port) for _ in range(3)]
            for client in leaving:
                headers = {"Authorization": f"Bearer {KEY}"}
                client.request("POST", "/v1/verify", '{"response": "gone"}', headers)
            until(lambda: len(batcher._waiting) == 3, "a full queue")
            assert not has_room()
            for client in leaving:
                client.close()
            until(lambda: not batcher._waiting, "all three dropped")
            until(has_room, "their places free")
        finally:
            may_go_on.set()
        assert first.result().status == ask(port, {"response": "next"}).status == 200
    assert checked == ["first", "next"]


def test_health_fails_while_the_model_does_and_not_for_one_request():
    failing = {"odd"}

    def check(rows):
        if failing & {row["response"] for row in rows}:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return [CHECKED if row["response"] else reslens.InputError("empty") for row in rows]

    def statuses(response):
        return ask(port, {"response": response}).status, ask(port, None, path="/health").status

    with serving(check) as port:
        assert statuses("odd") == (500, 200)
        failing |= {"plain", "trial"}
        assert statuses("plain") == (503, 503)
        assert statuses("") == (422, 503)
        failing.clear()
        assert ask(port, None, path="/health").status == 200


def test_the_trial_of_health_reaches_the_model(verifier):
    (outcome,) = verifier.outcomes([trial_row(verifier.detector)])
    assert len(outcome.sentences) == 1


def test_a_lack_of_memory_is_worth_another_try():
    def check(rows):
        if rows[0]["response"] == "raised":
            raise MemoryError
        return [CHECKED if rows[0]["response"] == "trial" else reslens.InputError(OUT_OF_MEMORY)]

    with serving(check) as port:
        for response in ("raised", "skipped"):
            reply = ask(port, {"response": response})
            assert (reply.status, reply.headers["Retry-After"]) == (503, "2")
        assert ask(port, None, path="/health").status == 200


@pytest.mark.parametrize("before", [b"", b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"])
def test_half_a_header_is_not_awaited_for_ever_but_a_slow_check_is(monkeypatch, before):
    monkeypatch.setattr(application, "_HEADER_SECONDS", 0.5)
    begun, closed = threading.Event(), threading.Event()

    def check(rows):
        begun.set()
        closed.wait()
        return [CHECKED]

    with serving(check) as port, ThreadPoolExecutor(1) as clients:
        try:
            slow = clients.submit(ask, port, {"response": "slow"})
            assert begun.wait(60)
            with socket.create_connection(("127.0.0.1", port), timeout=60) as client:
                client.sendall(before)
                while before and b"ok" not in client.recv(1000):
                    pass
                client.sendall(b"POST /v1/verify HTTP/1.1\r\nHo")
                assert client.recv(1000) == b""
        finally:
            closed.set()
        assert slow.result().status == 200


def test_another_host_needs_a_key_and_a_taken_port_is_named(monkeypatch):
    monkeypatch.delenv("RESLENS_API_KEY", raising=False)
    for host in ("0.0.0.0", ""):
        with pytest.raises(reslens.InputError, match="RESLENS_API_KEY"):
            reserve(host, 0)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(reslens.ReslensError, match="already in use"):
            reserve("127.0.0.1", port)


@pytest.mark.slow
def test_sigterm_finishes_the_accepted_request_and_no_text_is_logged(tmp_path):
    words = [*RESLENS, "serve", "--detector", fitted().detector, "--port", 0]
    command = Command(words, tmp_path / "serve", os.environ | {"RESLENS_API_KEY": KEY})
    try:
        port, body = port_of(command), json.dumps(BODIES[0]).encode()
        connection = http.client.HTTPConnection("127.0.0.1", port)
        headers = {"Authorization": f"Bearer {KEY}", "Content-Length": str(len(body))}
        connection.request("POST", "/v1/verify?secret", body[:10], headers)
        assert ask(port, BODIES[1]).status == 200  # so the first has been accepted by now
        command.process.terminate()
        until(lambda: refuses(port), "the port close")
        connection.send(body[10:])
        assert len(json.load(connection.getresponse())["sentences"]) == 2
        command.finish()
    finally:
        if command.process.poll() is None:
            command.process.kill()
    log = command.out + command.err
    assert not any(text in log for text in ("secret", KEY, BODIES[0]["response"][:9]))


def refuses(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0
