"""Every process of a run has the driver's code, or its rows could differ unnoticed."""

import hashlib
import os
import socket
from functools import cache
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

from reslens.core.errors import ReslensError

# An editable install keeps these in folders of their own.
_PACKAGES = ("reslens", "reslens.storage", "reslens.tasks", "reslens.workflows")


@cache
def code_here() -> str:
    """The version and a hash of the source, which a checkout and its wheel share."""
    sources = {}
    for package in _PACKAGES:
        root = Path(import_module(package).__path__[0])
        for folder, _, names in os.walk(root):
            for path in (Path(folder, name) for name in names if name.endswith(".py")):
                parts = path.relative_to(root).with_suffix("").parts
                if all(part.isidentifier() for part in parts):  # not an editor's copy
                    sources[".".join((package, *parts))] = path.read_bytes()
    digest = hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()
    return f"{version('reslens')} (code {digest[:8]})"


def refuse_other_code(drivers: str) -> None:
    """`drivers` is what `code_here` gave in the driver."""
    if code_here() != drivers:
        raise ReslensError(
            f"{socket.gethostname()} has reslens {code_here()}, and this command is {drivers}; "
            "install the same code on every host, and start the command again after an edit"
        )
