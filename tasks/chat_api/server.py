"""Which model is asked where, and what it is asked."""

import hashlib
import importlib.util
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from reslens.core.errors import InputError, ReslensError

KEY_VARIABLE = "OPENAI_API_KEY"
# A reply's `finish_reason`, beside "end" and "length".
REFUSED = "refused"
UNANSWERED = "unanswered"  # the reply's text is the reason to skip its example
_ENDPOINT = "/chat/completions"

Conversation = Sequence[Mapping[str, Any]]  # its turns, as transformers' chat templates take them


class ChatRequest(NamedTuple):
    turns: Conversation
    max_tokens: int | None
    temperature: float = 0.0
    sample: int | None = None  # tells apart the draws for one conversation, and is not sent
    # Parameters that only some servers know. Each is left out where the server rejects it.
    optional: Mapping[str, Any] = {}
    # Whether `max_tokens` only guards against a reply without end. A server that rejects it has a
    # lower limit of its own.
    limit_is_optional: bool = False


class FailedRequestError(Exception):
    """The fault may be the prompt's or the server's. Only other prompts can tell."""

    def __init__(self, reason: str, if_all_fail: ReslensError, status: int | None = None) -> None:
        super().__init__(reason)
        self.if_all_fail = if_all_fail
        self.is_invalid = status in (400, 422)  # the server blames something in the request
        self.may_be_too_large = self.is_invalid or status in (413, 429)


@dataclass(frozen=True)
class Server:
    """It never holds the key, which is read from the environment where it is sent."""

    address: str
    model: str
    concurrency: int
    key_variables: Sequence[str] = (KEY_VARIABLE,)  # the first that is set counts

    def __str__(self) -> str:
        return f"{self.model} at {self.address}"

    @property
    def base_url(self) -> str:
        if not urlsplit(self.address).path:
            return f"{self.address}/v1"
        return self.address.removesuffix(_ENDPOINT)

    @property
    def key_variable(self) -> str:
        return next(filter(os.environ.get, self.key_variables), self.key_variables[-1])

    def hash_of(self, request: ChatRequest) -> str:
        """With the address, since two servers may give one name to different models."""
        required = [request.turns, request.max_tokens, request.temperature, request.sample]
        asked = [self.base_url, self.model, required, *sorted(request.optional.items())]
        return hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()[:32]


class Origin(NamedTuple):
    """What makes two addresses the same server."""

    scheme: str
    host: str | None
    port: int

    @staticmethod
    def of(address: str) -> "Origin":
        url = urlsplit(address)
        return Origin(url.scheme, url.hostname, url.port or (443 if url.scheme == "https" else 80))


def require_openai(flag: str) -> None:
    if importlib.util.find_spec("openai") is None:
        raise InputError(f"{flag} needs the extra `openai`: pip install 'reslens[openai]'")
