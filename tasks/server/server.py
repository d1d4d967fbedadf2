"""Which model is asked where, and what it is asked."""

import hashlib
import importlib.util
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from reslens.core.errors import InputError

KEY_VARIABLE = "OPENAI_API_KEY"
# A reply's `finish_reason`, beside "end" and "length".
REFUSED = "refused"
TOO_LONG = "too long"  # the prompt was, and the reply's text is the server's explanation
_ENDPOINT = "/chat/completions"


class ChatRequest(NamedTuple):
    turns: Sequence[Mapping[str, Any]]  # as transformers' chat templates take them
    max_tokens: int
    temperature: float = 0.0
    sample: int | None = None  # tells apart the draws for one conversation, and is not sent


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
        return next(filter(os.environ.get, self.key_variables), KEY_VARIABLE)

    def hash_of(self, request: ChatRequest) -> str:
        """With the address, since two servers may give one name to different models."""
        asked = json.dumps([self.base_url, self.model, request], sort_keys=True)
        return hashlib.sha256(asked.encode()).hexdigest()[:32]


def require_openai(flag: str) -> None:
    if importlib.util.find_spec("openai") is None:
        raise InputError(f"{flag} needs the extra `openai`: pip install 'reslens[openai]'")
