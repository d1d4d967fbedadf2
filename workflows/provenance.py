"""What a run records so that it can be repeated: its command line and the versions in use."""

import platform
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from reslens.core.options import Settings
from reslens.tasks.models.model_files import ModelFiles

_PACKAGES = ("reslens", "torch", "transformers", "datasets", "ray", "duckdb", "scikit-learn")
_ESCAPES = {"\\n": "\n", "\\t": "\t", "\\\\": "\\"}


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


def unescape_template(typed: str) -> str:
    r"""On the command line `\n`, `\t` and `\\` stand for a newline, a tab and a backslash."""
    return re.sub(r"\\[nt\\]", lambda found: _ESCAPES[found[0]], typed)


def _escape_template(template: str) -> str:
    return template.replace("\\", "\\\\").replace("\n", "\\n").replace("\t", "\\t")


def command_line(
    files: ModelFiles,
    settings: Settings,
    dtype: str,
    data_options: Mapping[str, Any],
    arguments: Sequence[str] = (),
) -> str:
    default = Settings(kind=settings.kind).recorded(dtype) | {"max_new_tokens": None}
    chosen = {k: v for k, v in settings.recorded(dtype).items() if v != default.get(k)}
    options = {
        "model": files.name,
        "revision": None if files.is_folder else files.revision,
        "trust_remote_code": files.trust_remote_code,
        "dtype": dtype,
        **data_options,
        **chosen,
        "template": settings.template and _escape_template(settings.template),
        "bos": None,
        "no_bos": not settings.bos,
    }
    words = ["reslens", "run" if settings.kind == "score" else "generate"]
    for name, value in options.items():
        if value is not None and value is not False:
            words += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
    return shlex.join([*words, *(["--", *arguments] if arguments else [])])
