"""Where reslens caches, and the one rule for writing anywhere else.

It replaces or removes only what it wrote itself, and only inside the place that the user named.
Files are known by their content, so a folder can be moved or copied.
"""

import base64
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from reslens.core.errors import InputError, ReslensError

PAGE = "report.html"
# Checked before a run begins. The first release drew these and a comparison, and signed none.
RUN_FIGURES = [
    f"{stem}.{form}"
    for stem in (
        *("cross_entropy_by_layer", "final_distribution", "roc", "diagnostics"),
        *("token_cross_entropy", "token_layers"),
    )
    for form in ("png", "pdf")
]


def cache_folder() -> Path:
    """`$RESLENS_CACHE`, or `reslens` in the user's cache folder. It may not exist yet."""
    from platformdirs import user_cache_path

    if chosen := os.environ.get("RESLENS_CACHE"):
        return Path(chosen).expanduser()
    earlier = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "reslens"
    return earlier if earlier.is_dir() else user_cache_path("reslens")


def claim(path: Path, is_ours: Callable[[Path], bool], what: str) -> None:
    """Refuse to write `path` unless it is missing, empty, or `what` ("a detector") of ours.

    Call it before the work begins. `is_ours` may raise OSError or ValueError to say no. A link that
    the user names stands for its target.
    """
    real = Path(os.path.realpath(path))
    if os.path.lexists(real) and not _holds(real, lambda f: not f.stat().st_size or is_ours(f)):
        raise InputError(
            f"{path} exists and is not {what} that reslens wrote; move it, or write elsewhere"
        )
    folder = next(parent for parent in real.parents if os.path.lexists(parent))
    if not folder.is_dir():
        raise InputError(f"cannot write {path}: {folder} is not a folder")
    for place in (folder, real):
        if os.path.lexists(place) and not os.access(place, os.W_OK):
            raise InputError(f"cannot write {path}: {place} is read-only")


def refuse_link(path: Path) -> None:
    """For a name that reslens chose inside the user's folder, which a link would lead out of."""
    if os.path.islink(path):  # noqa: PTH114, since Path's raises in a folder that cannot be read
        raise InputError(f"{path} is a link, which reslens does not write through; move it")


def is_report_file(path: Path) -> bool:
    """A page, a comparison's table, or a figure under the name that it was drawn for."""
    if path.suffix not in (".png", ".pdf"):
        with path.open("rb") as file:
            head = file.read(8192)
        if path.name == "comparison.csv":
            return head.startswith(b"run_id,model,parameters,n_layers,dataset,status,")
        return " · reslens</title>".encode() in head
    content, page = path.read_bytes(), path.with_name(PAGE)
    signature = f"reslens {path.stem}".encode()
    in_png = (len(signature) + 9).to_bytes(4) + b"tEXtSoftware\0" + signature
    if in_png in content or b"/Creator (%s)" % signature in content:
        return True
    if (path.name not in RUN_FIGURES and path.stem != "comparison") or b"Matplotlib" not in content:
        return False
    if path.suffix == ".pdf":
        return b"/CreationDate" not in content  # which matplotlib writes unless it is told not to
    if _holds(page, is_report_file):
        return base64.b64encode(content) in page.read_bytes()
    return is_report_file(path.with_suffix(".pdf"))


def claim_files(
    folder: Path,
    names: Iterable[str],
    is_ours: Callable[[Path], bool] = is_report_file,
    what: str = "part of a report",
) -> None:
    for name in names:
        refuse_link(folder / name)
        claim(folder / name, is_ours, what)


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """A report's files. If one name is taken by somebody else's file, none is written."""
    claim_files(folder, files)
    try:
        # The page last, since the old one vouches for the unsigned figures beside it.
        for name in sorted(files, key=PAGE.__eq__):
            with replacing(folder / name) as scratch:
                scratch.write_bytes(files[name])
    except OSError as error:
        raise ReslensError(f"cannot write into {folder}: {error.strerror}") from error


def remove_report(folder: Path) -> None:
    """Its page and figures, and the folder too unless it holds anything else."""
    if folder.is_symlink():
        return
    named = (folder / PAGE, *folder.glob("*.png"), *folder.glob("*.pdf"))
    try:
        for path in [path for path in named if _holds(path, is_report_file)]:
            path.unlink()
    except OSError as error:
        raise ReslensError(f"cannot remove the report in {folder}: {error.strerror}") from error
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that takes the place of `path` if the block succeeds.

    So no reader sees half a file. A link stays, and its target is replaced.
    """
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    try:
        yield scratch
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def _holds(path: Path, is_ours: Callable[[Path], bool]) -> bool:
    with suppress(OSError, ValueError):
        return path.is_file() and not path.is_symlink() and is_ours(path)
    return False
