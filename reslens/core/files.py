"""Where reslens caches, and the one rule for writing anywhere else.

It replaces or removes only what it wrote itself, and only inside the place that the user named.
Files are known by their content, so a folder can be moved or copied.
"""

import hashlib
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from reslens.core.errors import InputError, ReslensError

PAGE = "report.html"
EXPERIMENT = "experiment.toml"
# Checked before a run begins.
_RUN_FIGURE_STEMS = (
    "cross_entropy_by_layer",
    "final_distribution",
    "roc",
    "diagnostics",
    "token_cross_entropy",
    "token_layers",
    "sentence_roc",
    "probe_by_layer",
    "settling",
    "early_exit",
)
RUN_FIGURES = [f"{stem}.{form}" for stem in _RUN_FIGURE_STEMS for form in ("png", "pdf")]
LENS_MARK = "reslens_lens"  # the key of a lens file's metadata that holds its format

_HEAD_BYTES = 8192  # a file of ours shows what it is within these
_TITLE_END = " · reslens</title>"
# How the titles end of the pages that a user saves: an inspection's, and a generation's.
_SAVED_TITLES = (", layer by layer", ", token by token")


def cache_folder() -> Path:
    """`$RESLENS_CACHE`, or `reslens` in the user's cache folder. It may not exist yet."""
    from platformdirs import user_cache_path

    if chosen := os.environ.get("RESLENS_CACHE"):
        return Path(chosen).expanduser()
    return user_cache_path("reslens")


def claim(path: Path, is_ours: Callable[[Path], bool], what: str) -> None:
    """Refuse to write `path` unless it is missing, empty, or `what` ("a detector") of ours.

    Call it before the work begins. `is_ours` may raise OSError or ValueError to say no. A link that
    the user names stands for its target.
    """
    real = Path(os.path.realpath(path))

    def is_replaceable(file: Path) -> bool:
        return file.stat().st_size == 0 or is_ours(file)

    if os.path.lexists(real) and not _is_file_that(real, is_replaceable):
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


def refuse_run_report(page: Path) -> None:
    """For a page that the user saves, which must not replace a stored run's or a comparison's."""
    page = Path(os.path.realpath(page))
    if page.name == PAGE and _is_file_that(page, _is_run_report):
        raise InputError(f"{page} is the report of a run, and would be lost; write elsewhere")


def _is_run_report(page: Path) -> bool:
    if not is_report_file(page):
        return False
    content = page.read_bytes()
    if not any(f"{title}{_TITLE_END}".encode() in content for title in _SAVED_TITLES):
        return True
    # A stored generation has the same page as a saved one, but in the folder named for its id.
    folder = page.parent.name
    return re.fullmatch("[0-9a-f]{12}", folder) is not None and folder.encode() in content


def is_lens_file(path: Path) -> bool:
    """Whether `reslens fit-lens` wrote it."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            return LENS_MARK in (file.metadata() or {})
    except (OSError, SafetensorError):
        return False


def is_detector_file(path: Path) -> bool:
    """Whether `reslens calibrate` wrote it."""
    return re.search(rb'"format":\s*"reslens-detector"', _head(path)) is not None


def signed(text: str) -> bytes:
    """A text that users may edit, under a comment by which to tell whether they have."""
    digest = hashlib.sha256(text.encode()).hexdigest()[:8]
    mark = f"# Written by reslens ({digest}), which leaves it alone once it is edited."
    return f"{mark}\n{text}".encode()


def is_report_file(path: Path) -> bool:
    """A page, a comparison's table, an unedited experiment, or a figure under its own name."""
    if path.name == EXPERIMENT:
        content = path.read_bytes()
        return content == signed(content.partition(b"\n")[2].decode())
    if path.name == "comparison.csv":
        return _head(path).startswith(b"run_id,model,parameters,n_layers,dataset,status,")
    if path.suffix not in (".png", ".pdf"):
        return _TITLE_END.encode() in _head(path)
    return _is_signed_figure(path, path.read_bytes())


def _is_signed_figure(path: Path, content: bytes) -> bool:
    signature = f"reslens {path.stem}".encode()
    png_text = b"Software\0" + signature
    png_chunk = len(png_text).to_bytes(4) + b"tEXt" + png_text
    return png_chunk in content or b"/Creator (%s)" % signature in content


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
        for name, content in files.items():
            with replacing(folder / name) as scratch:
                scratch.write_bytes(content)
    except OSError as error:
        raise ReslensError(f"cannot write into {folder}: {error.strerror}") from error


def remove_report(folder: Path) -> None:
    """Its page, figures and experiment, and the folder too unless it holds anything else."""
    if folder.is_symlink():
        return
    candidates = (folder / PAGE, folder / EXPERIMENT, *folder.glob("*.png"), *folder.glob("*.pdf"))
    try:
        for path in candidates:
            if _is_file_that(path, is_report_file):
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


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _is_file_that(path: Path, is_ours: Callable[[Path], bool]) -> bool:
    with suppress(OSError, ValueError):
        return path.is_file() and not path.is_symlink() and is_ours(path)
    return False
