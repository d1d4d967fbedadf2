"""Where reslens caches, and how it writes a file so that no reader sees half of it."""

import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from reslens.core.errors import InputError, ReslensError


def cache_folder() -> Path:
    """`$RESLENS_CACHE`, or `reslens` in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("RESLENS_CACHE"):
        return Path(chosen).expanduser()
    earlier = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "reslens"
    return earlier if earlier.is_dir() else user_cache_path("reslens")


def claim(path: Path, is_ours: Callable[[Path], bool], what: str) -> None:
    """Refuse to write `path` unless it is missing, empty, or `what` ("a detector") of ours.

    Call it before the work begins. `is_ours` may raise OSError or ValueError to say no.
    """
    try:
        if not path.exists() or (path.is_file() and (not path.stat().st_size or is_ours(path))):
            return
    except (OSError, ValueError):
        pass
    raise InputError(
        f"{path} exists and is not {what} that reslens wrote; move it, or write elsewhere"
    )


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    try:
        for name, content in files.items():
            with replacing(folder / name) as scratch:
                scratch.write_bytes(content)
    except OSError as error:
        raise ReslensError(f"cannot write into {folder}: {error.strerror}") from error
