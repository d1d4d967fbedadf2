import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from reslens.tasks.report import report_files
from tests.tiny import save_tiny, tiny_model, tiny_tokenizer

CHAT_TEMPLATE = (
    "{% for turn in messages %}<s>{{ turn.role }}\n{{ turn.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
KEY = "sk-a-key-that-must-reach-nothing"


def completion(content, finish_reason="stop", **message):
    message = {"role": "assistant", "content": content, **message}
    return 200, {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]}, {}


def failure(status, message="no", headers=None, **error):
    return (
        status,
        {"error": {"message": message, **error}},
        {"retry-after-ms": "1", **(headers or {})},
    )


class FaultyServer(ThreadingHTTPServer):
    """`respond` takes a request's body, and gives the status, the body and the headers."""

    def __init__(self, respond):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.respond = respond
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.bodies, self.keys = [], []
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    @property
    def questions(self):
        return [body["messages"][-1]["content"] for body in self.bodies]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(body)
        self.server.keys.append(self.headers["authorization"].removeprefix("Bearer "))
        status, content, headers = self.server.respond(body)
        if status is None:  # the connection drops
            return
        self.send_response(status)
        for name, value in {"content-type": "application/json", **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def faulty():
    servers = []

    def start(respond):
        servers.append(FaultyServer(respond))
        return servers[-1]

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.delenv("RESLENS_JUDGE_API_KEY", raising=False)


@pytest.fixture
def undrawn(monkeypatch):
    """Drawing takes most of a run's time."""
    monkeypatch.setattr(report_files, "run_report", lambda *_: {"report.html": b""})


@pytest.fixture(scope="package")
def chat_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "chatty"
    model = tiny_model("llama")
    model.generation_config.do_sample = True  # or `transformers serve` ignores a temperature
    model.save_pretrained(folder)
    tiny_tokenizer(chat_template=CHAT_TEMPLATE).save_pretrained(folder)
    return folder


@pytest.fixture(scope="package")
def stand_in(tmp_path_factory):
    """It has no chat template."""
    return save_tiny(tmp_path_factory.mktemp("models") / "stand-in")


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
