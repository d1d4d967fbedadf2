"""The socket and the server that the application runs on."""

import ipaddress
import os
import socket
from collections.abc import Callable

import uvicorn
from fastapi import FastAPI

from reslens.core.errors import InputError, ReslensError

KEY_VARIABLE = "RESLENS_API_KEY"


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
