"""One request to OpenAI's chat API, and what each of its faults means for a run."""

import json
import logging
import os
import re
import socket
import ssl
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import openai
import regex

from reslens.core.errors import InputError, ReslensError, first_line
from reslens.storage.replies import ServerReply
from reslens.tasks.chat_api.server import (
    KEY_VARIABLE,
    REFUSED,
    UNANSWERED,
    ChatRequest,
    FailedRequestError,
    Origin,
    Server,
)
from reslens.tasks.data.logs.logged_turns import read_answer
from reslens.tasks.data.values import UnreadableRowError

_RETRIES = 10  # of a rate limit or a passing error. Their waits add up to about a minute.
_FEW_RETRIES = 2
_CONNECT_SECONDS = 10
# A reply is awaited as long as a slow server takes to write all that it may.
_LEAST_SECONDS, _MOST_SECONDS, _SECONDS_FOR_A_TOKEN = 600, 7200, 0.2
_NO_KEY = "no-key"  # the package insists on one, and a server of one's own mostly needs none
_FINISH_REASONS = {
    "length": "length",
    "model_length": "length",
    "content_filter": REFUSED,
    "refusal": REFUSED,
}
_BROKEN_OFF = ("abort", "error", "insufficient_system_resource")
# No standard covers a filtered prompt. These are the words that servers use.
_IS_FILTERED = re.compile(r"content.(filter|policy)|invalid_prompt|moderation", re.IGNORECASE)
_UNSUPPORTED = ("unsupported_parameter", "unsupported_value")
_GO_ON = "what has arrived is kept, and the same command goes on from here"
# Each match takes a token at least: a few characters of a script without spaces, a word, digits.
_AT_LEAST_A_TOKEN = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]{1,4}|[\p{L}\p{M}'’]+|\d{1,3}")
_SMALLEST_WINDOW = 32  # tokens. A server that reports fewer does not count them.
_USUAL_WINDOWS = 1024  # are multiples of this, give or take the few tokens that are always kept
_log = logging.getLogger(__name__)


class _Completion(NamedTuple):
    reply: ServerReply
    prompt_tokens: int  # as the server counts what it read; 0 where it does not say


class _BrokenReplyError(FailedRequestError):
    """The server reported success, and sent no whole reply."""


class ChatClient:
    """Several threads may ask at once."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self._key = os.environ.get(server.key_variable, "").strip()
        if not re.fullmatch("[ -~]*", self._key):  # the HTTP library's error would quote it
            raise InputError(f"{server.key_variable} holds a character that no key has")
        _check_reachable(server)
        # A proxy of the environment, or a redirect, would be an address that the user did not give.
        http_client = openai.DefaultHttpxClient(
            trust_env=False, follow_redirects=False, verify=ssl.create_default_context()
        )
        if KEY_VARIABLE not in server.key_variables:
            http_client.event_hooks["request"].append(self._withhold_other_credentials)
        self._patient = openai.OpenAI(
            base_url=server.base_url,
            api_key=self._key or _NO_KEY,
            max_retries=_RETRIES,
            http_client=http_client,
        )
        self._impatient = self._patient.with_options(max_retries=_FEW_RETRIES)
        self._supported: set[str] = set()
        self._unsupported: set[str] = set()
        self._has_own_limit = False
        self._lock = threading.RLock()

    def close(self) -> None:
        self._patient.close()

    def _withhold_other_credentials(self, request: Any) -> None:
        """The package adds the headers that the environment holds beside OPENAI_API_KEY."""
        lines = os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()
        custom = [line.partition(":")[0].strip() for line in lines]
        for name in ("OpenAI-Organization", "OpenAI-Project", *custom):
            request.headers.pop(name, None)
        request.headers["Authorization"] = f"Bearer {self._key or _NO_KEY}"

    def ask(self, request: ChatRequest, patiently: bool = True) -> ServerReply:
        """Raises FailedRequestError for any failure that could be this prompt's alone."""
        send = partial(self._send, self._patient if patiently else self._impatient)
        reply, n_read = self._within_own_limit(send, request)
        if _was_cut(send, request, n_read):
            reason = f"too long for the server: it read only {n_read:,} tokens of the prompt"
            return ServerReply(reason, UNANSWERED)
        return reply

    def _within_own_limit(self, send: "_Send", request: ChatRequest) -> _Completion:
        """A server may reject a limit that is past its window, or past what it ever writes."""
        if not request.limit_is_optional:
            return self._with_supported_parameters(send, request)
        if not self._has_own_limit:
            try:
                return self._with_supported_parameters(send, request)
            except FailedRequestError as failure:
                if not failure.may_be_too_large:
                    raise
        completion = self._with_supported_parameters(send, request._replace(max_tokens=None))
        self._has_own_limit = True
        return completion

    def _with_supported_parameters(self, send: "_Send", request: ChatRequest) -> _Completion:
        """If the request succeeds without its optional parameters, they are tried one by one."""

        def send_with(names: set[str]) -> _Completion:
            optional = {name: value for name, value in request.optional.items() if name in names}
            completion = send(request._replace(optional=optional))
            self._supported.update(optional)
            return completion

        hoped_for = request.optional.keys() - self._unsupported
        try:
            return send_with(hoped_for)
        except FailedRequestError as failure:
            if not failure.is_invalid or hoped_for <= self._supported:
                raise
        with self._lock:
            completion = send_with(self._supported)
            for name in sorted(hoped_for - self._supported - self._unsupported):
                try:
                    completion = send_with(self._supported | {name})
                except FailedRequestError as failure:
                    if not failure.is_invalid:
                        raise
                    self._unsupported.add(name)
            return completion

    def _send(self, api: openai.OpenAI, request: ChatRequest) -> _Completion:
        """The package retries by a response's status, and a gateway may fail with 200."""
        for _ in range(_FEW_RETRIES):
            with suppress(_BrokenReplyError):
                return self._send_once(api, request)
        return self._send_once(api, request)

    def _send_once(self, api: openai.OpenAI, request: ChatRequest) -> _Completion:
        """No error of the package is chained to ours, since a server may quote the key."""
        body = self._body(request)
        try:
            response = api.chat.completions.with_raw_response.create(
                **body, timeout=_timeout(request)
            )
        except openai.APIStatusError as error:
            rejection = error
        except openai.APIConnectionError as error:
            cause = self._quoted(first_line(error.__cause__ or error))
            silent = ReslensError(f"{self.server} does not answer ({cause}); {_GO_ON}")
            raise FailedRequestError(cause, silent) from None
        else:
            return self._completion(response.http_response.text)
        parameter = rejection.param
        if rejection.code in _UNSUPPORTED and parameter in {"max_tokens", "temperature"} & {*body}:
            self._do_without(str(parameter))
            return self._send_once(api, request)
        # Not the whole body, which may repeat the prompt and so hold any word.
        cause = f"{rejection.code} {_explanation(rejection)}"
        if rejection.status_code in (400, 403, 422) and _IS_FILTERED.search(cause):
            return _Completion(ServerReply("", REFUSED), 0)
        raise self._error_for(rejection, request)

    def _body(self, request: ChatRequest) -> dict[str, Any]:
        """Many servers know only `max_tokens`, and OpenAI's reasoning models only its successor."""
        messages = [_message(turn) for turn in request.turns]
        body: dict[str, Any] = {"model": self.server.model, "messages": messages}
        limit = "max_completion_tokens" if "max_tokens" in self._unsupported else "max_tokens"
        if request.max_tokens:
            body[limit] = request.max_tokens
        if "temperature" not in self._unsupported:
            body["temperature"] = request.temperature
        return body | {"extra_body": request.optional}

    def _do_without(self, parameter: str) -> None:
        with self._lock:
            if parameter == "temperature" and parameter not in self._unsupported:
                _log.warning("%s takes no temperature, so it samples at its own", self.server)
            self._unsupported.add(parameter)

    def _completion(self, response: str) -> _Completion:
        try:
            completion = json.loads(response)
            choice = completion["choices"][0]
            message, reason = dict(choice["message"]), choice.get("finish_reason")
            content = message.get("content") or message.get("refusal") or ""
            turn = message | {"role": "assistant", "content": content}
            text = read_answer(turn, "the reply").as_response()
        except (ValueError, LookupError, TypeError, UnreadableRowError):
            problem = f"sent no chat completion, but: {self._quoted(response)}"
            lasting = ReslensError(f"{self.server} {problem}")
            raise _BrokenReplyError(f"it {problem}", lasting) from None
        if reason in _BROKEN_OFF:
            lasting = ReslensError(f"{self.server} broke off a reply ({reason}); {_GO_ON}")
            raise _BrokenReplyError(f"it broke off the reply ({reason})", lasting)
        finish_reason = REFUSED if message.get("refusal") else _FINISH_REASONS.get(reason, "end")
        reply = ServerReply(_valid_unicode(text), finish_reason)
        match completion:
            case {"usage": {"prompt_tokens": int(prompt_tokens)}}:
                return _Completion(reply, prompt_tokens)
        return _Completion(reply, 0)

    def _error_for(self, error: openai.APIStatusError, request: ChatRequest) -> Exception:
        server, status = self.server, error.status_code
        said = self._quoted(_explanation(error) or error.response.text)
        if status == 401:  # its explanation may show a part of the key
            problem = "refuses the key in" if self._key else "wants a key; put it in"
            return InputError(f"{server} {problem} {server.key_variable}")
        if status in (404, 405):
            return InputError(
                f"{server} is not found; check the model's name, and the address, which mostly "
                f"ends in /v1. The server says: {said}"
            )
        if error.response.is_redirect:
            target = self._quoted(error.response.headers.get("location", "another address"))
            return InputError(f"{server} redirects to {target}; if you trust that address, give it")
        lasting = ReslensError(f"{server} keeps failing ({status}: {said}); {_GO_ON}")
        if status == 403:
            lasting = InputError(
                f"{server} denies access; check {server.key_variable}. It says: {said}"
            )
        elif status in (400, 413, 422):
            question = request.turns[-1]["content"]
            lasting = InputError(
                f"{server} rejects the request for {question!r:.60}, and no other prompt "
                f"succeeds. It says: {said}"
            )
        return FailedRequestError(f"{said} ({status})", lasting, status)

    def _quoted(self, text: str) -> str:
        """The server's words, for a message: short, and without the key."""
        if self._key:
            text = text.replace(self._key, "[the key]")
        return _valid_unicode(" ".join(text.split())[:300])


_Send = Callable[[ChatRequest], _Completion]


def _timeout(request: ChatRequest) -> openai.Timeout:
    seconds = request.max_tokens * _SECONDS_FOR_A_TOKEN if request.max_tokens else _MOST_SECONDS
    return openai.Timeout(max(seconds, _LEAST_SECONDS), connect=_CONNECT_SECONDS)


def _was_cut(send: _Send, request: ChatRequest, n_read: int) -> bool:
    """Ollama shortens a prompt that does not fit its window, and only its count shows that.

    The server's tokenizer is unknown. So the count must be fewer than any tokenizer would give,
    or have the size of a window and stay the same for a longer prompt.
    """
    if n_read < _SMALLEST_WINDOW:
        return False
    text = "\n".join(turn["content"] or "" for turn in request.turns)
    if n_read < len(_AT_LEAST_A_TOKEN.findall(text)):
        return True
    if (n_read + 4) % _USUAL_WINDOWS > 8:
        return False
    *earlier, last = request.turns
    longer = [*earlier, {**last, "content": last["content"] + " and so on" * 4}]
    with suppress(FailedRequestError):
        return send(ChatRequest(longer, max_tokens=1)).prompt_tokens == n_read
    return False


def _check_reachable(server: Server) -> None:
    """A mistyped address is no passing error, and should not take a minute of retries."""
    _, host, port = Origin.of(server.address)
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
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
