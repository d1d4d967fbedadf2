"""The HTTP application (who may ask, how much, and what they get back) and its socket."""

import asyncio
import ipaddress
import os
import secrets
import socket
from collections.abc import Awaitable, Callable
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import ClientDisconnect

from reslens.core.errors import InputError, ReslensError
from reslens.workflows.service.batching import Outcome
from reslens.workflows.service.verifier import Row, Verification

MAX_BODY_BYTES = 2**20
QUEUE = 64  # requests that are accepted at once, for each replica
_BODY_SECONDS = 30
_RETRY_SECONDS = 2

Check = Callable[[Row], Awaitable[Outcome]]

KEY_VARIABLE = "RESLENS_API_KEY"


class VerifyRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    response: str = Field(description="The answer to check.")
    context: str | list[Any] | dict[str, Any] | None = Field(
        None, description="What it should rest on: a text, a list of passages or an object."
    )
    question: str | None = None
    columns: dict[str, Any] = Field({}, description="Others that the detector's template names.")


def make_application(check: Check, api_key: str | None, queue: int = QUEUE) -> FastAPI:
    # FastAPI's pages of documentation would load their scripts from another host.
    application = FastAPI(title="reslens", docs_url=None, redoc_url=None)
    places = asyncio.Semaphore(queue)
    body = {"content": {"application/json": {"schema": VerifyRequest.model_json_schema()}}}

    @application.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    # The route reads the body itself, so that a request that is refused is never held in memory.
    @application.post("/v1/verify", openapi_extra={"requestBody": body})
    async def verify(request: Request) -> Verification:
        if api_key:
            _check_key(request, api_key)
        if places.locked():
            cause = f"{queue} requests are waiting already; try again"
            raise HTTPException(503, cause, {"Retry-After": str(_RETRY_SECONDS)})
        async with places:
            outcome = await check(_row(await _read_body(request)))
        if isinstance(outcome, ReslensError):
            raise HTTPException(422 if isinstance(outcome, InputError) else 500, str(outcome))
        return outcome

    return application


def _check_key(request: Request, api_key: str) -> None:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not secrets.compare_digest(key.encode(), api_key.encode()):
        cause = "send the server's key as `Authorization: Bearer KEY`"
        raise HTTPException(401, cause, {"WWW-Authenticate": "Bearer"})


async def _read_body(request: Request) -> bytes:
    too_large = HTTPException(413, f"the body is over {MAX_BODY_BYTES:,} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"the body did not arrive in {_BODY_SECONDS} seconds") from None
    return bytes(body)


def _row(body: bytes) -> Row:
    try:
        request = VerifyRequest.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        field = first["loc"][0] if first["loc"] else "the body"
        raise HTTPException(422, f"{field!s:.60}: {first['msg']}") from None
    return request.columns | request.model_dump(exclude={"columns"})


def api_key() -> str | None:
    key = os.environ.get(KEY_VARIABLE, "").strip()
    if not key.isascii():
        raise InputError(f"{KEY_VARIABLE} must be ASCII, since requests bear it in a header")
    return key or None


def reserve(host: str, port: int) -> socket.socket:
    """Bound, but not yet listening, so that a taken port is told before the model loads."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
    except (OSError, UnicodeError) as error:
        raise InputError(f"--host {host}: {error}") from error
    if not ipaddress.ip_address(address[0]).is_loopback and not api_key():
        raise InputError(
            f"--host {host} can be reached from other machines; set {KEY_VARIABLE} to a key, "
            "which requests must then bear"
        )
    reserved = socket.socket(family, kind, protocol)
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        reserved.bind(address)
    except OSError as error:
        reserved.close()
        raise ReslensError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
    return reserved


def listen(application: FastAPI, reserved: socket.socket, tell: Callable[[str], None]) -> None:
    """Until SIGTERM or Ctrl-C, after which the requests that were accepted are finished."""
    host, port = reserved.getsockname()[:2]
    reserved.listen()
    tell(f"listening on http://{f'[{host}]' if ':' in host else host}:{port}")
    # An access log would hold whatever a client put into its URL.
    config = uvicorn.Config(application, access_log=False, log_level="warning", ws="none")
    uvicorn.Server(config).run([reserved])
