"""One request to OpenAI's chat API, and what each of its faults means for a run."""

import json
import logging
import os
import re
import socket
import ssl
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import openai

from reslens.core.errors import InputError, ReslensError, first_line
from reslens.storage.replies import ServerReply
from reslens.tasks.data.logs.logged_turns import read_answer
from reslens.tasks.data.values import UnreadableRowError
from reslens.tasks.server.server import REFUSED, TOO_LONG, ChatRequest, Server

_RETRIES = 10  # of a rate limit or a passing error. Their waits add up to about a minute.
_BROKEN_REPLY_RETRIES = 2
_CONNECT_SECONDS = 10
_NO_KEY = "no-key"  # the package insists on one, and a server of one's own mostly needs none
_FINISH_REASONS = {
    "length": "length",
    "model_length": "length",
    "content_filter": REFUSED,
    "refusal": REFUSED,
}
_BROKEN_OFF = ("abort", "error", "insufficient_system_resource")
# No standard covers a prompt's rejection. These are the words that servers use.
_IS_FILTERED = re.compile(r"content.(filter|policy)|invalid_prompt|moderation", re.IGNORECASE)
_IS_TOO_LONG = re.compile(r"context.(length|window|size)|too long|takes at most", re.IGNORECASE)
_UNSUPPORTED = ("unsupported_parameter", "unsupported_value")
_GO_ON = "what has arrived is kept, and the same command goes on from here"
_log = logging.getLogger(__name__)


class _BrokenReplyError(ReslensError):
    """The server reported success, and sent no whole reply."""


class ChatClient:
    """Several threads may ask at once."""

    def __init__(self, server: Server) -> None:
        self._server = server
        self._key = os.environ.get(server.key_variable, "").strip()
        if not re.fullmatch("[ -~]*", self._key):  # the HTTP library's error would quote it
            raise InputError(f"{server.key_variable} holds a character that no key has")
        _check_reachable(server)
        # A proxy of the environment, or a redirect, would be an address that the user did not give.
        http_client = openai.DefaultHttpxClient(
            trust_env=False, follow_redirects=False, verify=ssl.create_default_context()
        )
        self._openai = openai.OpenAI(
            base_url=server.base_url,
            api_key=self._key or _NO_KEY,
            max_retries=_RETRIES,
            http_client=http_client,
        )
        self._unsupported: set[str] = set()
        self._lock = threading.Lock()

    def close(self) -> None:
        self._openai.close()

    def ask(self, request: ChatRequest) -> ServerReply:
        """The package retries by a response's status, and a gateway may fail with 200."""
        for _ in range(_BROKEN_REPLY_RETRIES):
            with suppress(_BrokenReplyError):
                return self._ask(request)
        return self._ask(request)

    def _ask(self, request: ChatRequest) -> ServerReply:
        """No error of the package is chained to ours, since a server may quote the key."""
        body = self._body(request)
        try:
            response = self._openai.chat.completions.with_raw_response.create(**body)
        except openai.APIStatusError as error:
            rejection = error
        except openai.APIConnectionError as error:
            cause = self._quoted(first_line(error.__cause__ or error))
            raise ReslensError(f"{self._server} does not answer ({cause}); {_GO_ON}") from None
        else:
            return self._reply(response.http_response.text)
        parameter = rejection.param
        if rejection.code in _UNSUPPORTED and parameter in {"max_tokens", "temperature"} & {*body}:
            self._do_without(str(parameter))
            return self._ask(request)
        return self._rejected(rejection, request)

    def _body(self, request: ChatRequest) -> dict[str, Any]:
        """Many servers know only `max_tokens`, and OpenAI's reasoning models only its successor."""
        messages = [_message(turn) for turn in request.turns]
        body: dict[str, Any] = {"model": self._server.model, "messages": messages}
        limit = "max_completion_tokens" if "max_tokens" in self._unsupported else "max_tokens"
        body[limit] = request.max_tokens
        if "temperature" not in self._unsupported:
            body["temperature"] = request.temperature
        return body

    def _do_without(self, parameter: str) -> None:
        with self._lock:
            if parameter == "temperature" and parameter not in self._unsupported:
                _log.warning("%s takes no temperature, so it samples at its own", self._server)
            self._unsupported.add(parameter)

    def _reply(self, completion: str) -> ServerReply:
        try:
            choice = json.loads(completion)["choices"][0]
            message, reason = dict(choice["message"]), choice.get("finish_reason")
            content = message.get("content") or message.get("refusal") or ""
            turn = message | {"role": "assistant", "content": content}
            text = read_answer(turn, "the reply").as_response()
        except (ValueError, LookupError, TypeError, UnreadableRowError):
            problem = f"sent no chat completion, but: {self._quoted(completion)}"
            raise _BrokenReplyError(f"{self._server} {problem}") from None
        if reason in _BROKEN_OFF:
            raise _BrokenReplyError(f"{self._server} broke off a reply ({reason}); {_GO_ON}")
        finish_reason = REFUSED if message.get("refusal") else _FINISH_REASONS.get(reason, "end")
        return ServerReply(_valid_unicode(text), finish_reason)

    def _rejected(self, error: openai.APIStatusError, request: ChatRequest) -> ServerReply:
        """What is wrong with one prompt is its reply. Anything else stops the run."""
        server, status = self._server, error.status_code
        # Not the whole body, which may repeat the prompt and so hold any word.
        cause = f"{error.code} {_explanation(error)}"
        said = self._quoted(_explanation(error) or error.response.text)
        if status in (400, 403, 422) and _IS_FILTERED.search(cause):
            return ServerReply("", REFUSED)
        if status == 413 or (status in (400, 422) and _IS_TOO_LONG.search(cause)):
            return ServerReply(said, TOO_LONG)
        if status == 401:  # its explanation may show a part of the key
            problem = "refuses the key in" if self._key else "wants a key; put it in"
            raise InputError(f"{server} {problem} {server.key_variable}")
        if status == 403:
            raise InputError(
                f"{server} denies access; check {server.key_variable}. It says: {said}"
            )
        if status in (404, 405):
            raise InputError(
                f"{server} is not found; check the model's name, and the address, which mostly "
                f"ends in /v1. The server says: {said}"
            )
        if error.response.is_redirect:
            target = self._quoted(error.response.headers.get("location", "another address"))
            raise InputError(f"{server} redirects to {target}; if you trust that address, give it")
        if status in (400, 422):
            question = request.turns[-1]["content"]
            raise InputError(f"{server} rejects the request for {question!r:.60}. It says: {said}")
        raise ReslensError(f"{server} keeps failing ({status}: {said}); {_GO_ON}")

    def _quoted(self, text: str) -> str:
        """The server's words, for a message: short, and without the key."""
        if self._key:
            text = text.replace(self._key, "[the key]")
        return _valid_unicode(" ".join(text.split())[:300])


def _check_reachable(server: Server) -> None:
    """A mistyped address is no passing error, and should not take a minute of retries."""
    url = urlsplit(server.address)
    port = url.port or {"http": 80, "https": 443}[url.scheme]
    try:
        socket.create_connection((url.hostname, port), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"cannot reach {server.address} (no proxy is used): {first_line(error)}"
        ) from None


def _message(turn: Mapping[str, Any]) -> dict[str, Any]:
    """The API takes no earlier thoughts, and a call's arguments as a text."""
    message = {key: turn[key] for key in ("role", "content", "tool_call_id") if key in turn}
    for call in turn.get("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        spelled_call = call | {"function": call["function"] | {"arguments": arguments}}
        message.setdefault("tool_calls", []).append(spelled_call)
    return message


def _explanation(error: openai.APIStatusError) -> str:
    match error.body:
        case {"message": str(text)} | {"detail": str(text)} | str(text):
            return text
    return ""


def _valid_unicode(text: str) -> str:
    """A reply that is cut inside an emoji may end in half of a surrogate pair."""
    return text.encode(errors="replace").decode()
