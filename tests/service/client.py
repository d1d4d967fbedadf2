"""A plain HTTP client of `reslens serve`."""

import http.client
import json
import re
from contextlib import closing, suppress
from types import SimpleNamespace

from tests.workflows.harness import until

KEY = "a-key-for-tests"


def ask(port, body, path="/v1/verify", **headers):
    """A dict is sent as JSON, and a list of bytes in chunks."""
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        content = json.dumps(body) if isinstance(body, dict) else body
        method = "GET" if body is None else "POST"
        with suppress(ConnectionError):  # a refusal may come before all of the body is sent
            connection.request(method, path, content, {"Authorization": f"Bearer {KEY}"} | headers)
        reply = connection.getresponse()
        return SimpleNamespace(status=reply.status, headers=reply.headers, body=json.load(reply))


def port_of(command):
    def listening():
        assert command.process.poll() is None, command.err
        return re.search(r"listening on http://127.0.0.1:(\d+)", command.err)

    return int(until(listening, "the server listen")[1])
