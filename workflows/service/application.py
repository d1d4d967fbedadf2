"""The HTTP application (who may ask, how much, and what they get back) and its socket."""

import asyncio
import ipaddress
import os
import secrets
import socket
from collections.abc import Callable
from typing import Any, Protocol

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import ClientDisconnect
from uvicorn.protocols.http.h11_impl import H11Protocol

from reslens.core.errors import InputError, ReslensError
from reslens.workflows.service.batching import Outcome, UnavailableError
from reslens.workflows.service.verifier import Row, Verification

MAX_BODY_BYTES = 2**20
QUEUE = 64  # requests that are accepted at once, for each replica
_HEADER_SECONDS = _BODY_SECONDS = 30
_RETRY = {"Retry-After": "2"}


class Check(Protocol):
    """A verifier in this process, or its replicas on a cluster."""

    async def __call__(self, row: Row) -> Outcome: ...

    async def is_healthy(self) -> bool: ...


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
        if not await check.is_healthy():
            raise HTTPException(503, "the model does not work", _RETRY)
        return {"status": "ok"}

    # The route reads the body itself, so that a request that is refused is never held in memory.
    @application.post("/v1/verify", openapi_extra={"requestBody": body})
    async def verify(request: Request) -> Verification:
        if api_key:
            _check_key(request, api_key)
        if places.locked():
            raise HTTPException(503, f"{queue} requests are waiting already; try again", _RETRY)
        async with places:
            outcome = await _while_connected(request, check, _row(await _read_body(request)))
        if isinstance(outcome, UnavailableError):
            raise HTTPException(503, str(outcome), _RETRY)
        if isinstance(outcome, ReslensError):
            raise HTTPException(422 if isinstance(outcome, InputError) else 500, str(outcome))
        return outcome

    return application


async def _while_connected(request: Request, check: Check, row: Row) -> Outcome:
    """After the body, all that can be received is that the client has gone."""
    checking, leaving = asyncio.create_task(check(row)), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([checking, leaving], return_when=asyncio.FIRST_COMPLETED)
        return checking.result() if checking.done() else UnavailableError("the client has gone")
    finally:
        checking.cancel()
        leaving.cancel()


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
    server_of(application).run([reserved])


def server_of(application: FastAPI) -> uvicorn.Server:
    # An access log would hold whatever a client put into its URL.
    config = uvicorn.Config(
        application, http=_TimedConnection, ws="none", access_log=False, log_level="warning"
    )
    return uvicorn.Server(config)


class _TimedConnection(H11Protocol):
    """uvicorn itself waits for the rest of a header for ever."""

    _header_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_header()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._await_header()

    def _await_header(self) -> None:
        if self._header_timer:
            self._header_timer.cancel()
        self._header_timer = self.loop.call_later(_HEADER_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()
