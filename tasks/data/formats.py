"""Telling what a data set's name points to, and which reader it needs."""

import difflib
import gzip
import io
import os
import re
import zlib
from pathlib import Path

import datasets

from reslens.core.errors import InputError, first_line
from reslens.tasks.data.arrow_tables import read_dataset, read_parquet
from reslens.tasks.data.decoding import decode
from reslens.tasks.data.delimited import read_delimited
from reslens.tasks.data.hub import open_folder, open_hub
from reslens.tasks.data.json_records import read_json
from reslens.tasks.data.limits import MAX_FILE_BYTES
from reslens.tasks.data.source import BUILT_IN, DataSource
from reslens.tasks.data.table import SourceTable, choose, refusal

_HUB_PREFIX = "hf://datasets/"
_HUB_ID = re.compile(r"[A-Za-z0-9][\w-]*/\w[\w.-]*", re.ASCII)
_FILE_ENDING = re.compile(r"\.[A-Za-z]\w{1,6}$")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_PLAIN_ENDINGS = ("", ".txt", ".text", ".md")
_FORMATS = "CSV, TSV, JSON, JSON Lines, Parquet, xlsx or plain text"


def open_table(source: DataSource) -> SourceTable:
    """The rows of anything but a built-in data set."""
    given = source.dataset
    if isinstance(given, datasets.DatasetDict):
        given = given[choose("dataset", "split", [str(split) for split in given], source.split)]
    if isinstance(given, datasets.Dataset):
        return read_dataset("dataset", given)
    if not isinstance(given, str | os.PathLike):
        kind = type(given).__name__
        raise InputError(f"dataset must be a name, a path or a datasets.Dataset, not {kind}")
    name = os.fspath(given)
    if not name.strip():
        raise InputError(f"--dataset is empty; give a file or one of {', '.join(BUILT_IN)}")
    try:
        path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib raises for "~$lock.xlsx")
        if path.is_dir():
            return read_dataset(name, open_folder(name, path, source))
        if path.exists():
            return _read_file(name, path, source)
    except OSError as error:
        raise refusal(name, f"cannot be read ({error.strerror or first_line(error)})") from error
    if isinstance(given, str) and _is_hub_id(name):
        return read_dataset(name, open_hub(name, source))
    raise refusal(name, f"no such file{_hint(name, path)}")


def _is_hub_id(name: str) -> bool:
    if name.startswith(_HUB_PREFIX):
        return bool(_HUB_ID.fullmatch(name.removeprefix(_HUB_PREFIX)))
    looks_local = _FILE_ENDING.search(name) or Path(name).parent.is_dir()
    return bool(_HUB_ID.fullmatch(name)) and not looks_local


def _hint(name: str, path: Path) -> str:
    if "://" in name:
        return "; download the file first, or give a hub data set as OWNER/NAME"
    known = [*BUILT_IN, *(beside.name for beside in path.parent.glob("*"))]
    if close := difflib.get_close_matches(path.name, known, n=1, cutoff=0.8):
        return f"; did you mean {close[0]!r}?"
    if _FILE_ENDING.search(name) or name.count("/") > 1:
        return ""
    return f"; built in are {', '.join(BUILT_IN)}, and {_HUB_PREFIX}OWNER/NAME is on the hub"


def _read_file(name: str, path: Path, source: DataSource) -> SourceTable:
    """Content decides before the ending does, since files get renamed."""
    ending = Path(path.name.lower().removesuffix(".gz")).suffix
    if path.suffix.lower() == ".parquet":
        return read_parquet(name, path)  # in batches, so it may be of any size
    data = _read_bytes(name, path)
    if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
        return read_parquet(name, io.BytesIO(data))
    if data.startswith(b"PK\x03\x04"):
        from reslens.tasks.data.workbook import read_workbook  # openpyxl is slow to import

        return read_workbook(name, data, source)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise refusal(name, "is an xls or password-protected workbook; save it as xlsx or CSV")
    if data.startswith((b"%PDF-", b"{\\rtf", b"\xff\xff\xff\xff", b"ARROW1", b"\x89PNG")):
        raise refusal(name, f"is not {_FORMATS}")
    text = decode(name, data, source.encoding)
    del data
    if re.match(r"\s*<(!doctype html|html|\?xml)", text, re.IGNORECASE):
        raise refusal(name, f"is a web page or XML, not {_FORMATS}")
    if text.startswith("version https://git-lfs"):
        raise refusal(name, "is a Git LFS pointer; fetch the data with `git lfs pull`")
    if ending in (".json", ".jsonl", ".ndjson") or _JSON_START.match(text):
        return read_json(name, text, source)
    return read_delimited(name, text, source, may_be_plain=ending in _PLAIN_ENDINGS)


def _read_bytes(name: str, path: Path) -> bytes:
    too_large = refusal(
        name, f"is larger than the limit of {MAX_FILE_BYTES >> 20:,} MiB; split it, or use Parquet"
    )
    if path.stat().st_size > MAX_FILE_BYTES:
        raise too_large
    content = io.BytesIO()
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        try:
            while chunk := stream.read(2**22):
                content.write(chunk)
                if content.tell() > MAX_FILE_BYTES:
                    raise too_large
        except (EOFError, zlib.error) as error:
            raise refusal(name, f"not a readable gzip file ({first_line(error)})") from error
    return content.getvalue()
