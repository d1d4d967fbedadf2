"""Telling what a data set's name points to, and which reader it needs."""

import difflib
import gzip
import io
import logging
import os
import re
import zlib
from pathlib import Path
from typing import Any

import chardet

from reslens.core.errors import InputError, first_line
from reslens.core.escaping import visible
from reslens.tasks.data.formats.arrow_tables import read_object, read_parquet
from reslens.tasks.data.formats.delimited import read_delimited
from reslens.tasks.data.formats.json_records import json_values, read_json
from reslens.tasks.data.source import (
    BUILT_IN,
    MAX_FILE_BYTES,
    DataSource,
    SourceTable,
    phrase_table,
    refusal,
)

_HUB_PREFIX = "hf://datasets/"
_HUB_ID = re.compile(r"[A-Za-z0-9][\w-]*/\w[\w.-]*", re.ASCII)
_FILE_ENDING = re.compile(r"\.[A-Za-z]\w{1,6}$")
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_FENCED = re.compile(r"\s*```\w*[ \t]*\n(.*\n)```\s*", re.DOTALL)
_LINE_END = re.compile(r"\r{0,2}\n|\r")
_JSON_ENDINGS = (".json", ".jsonl", ".ndjson")
_BINARY_KINDS: dict[bytes | tuple[bytes, ...], str] = {
    b"%PDF-": "a PDF",
    b"{\\rtf": "an RTF document",
    b"PK\x03\x04": "a zip archive or an Office document",
    b"\xd0\xcf\x11\xe0": "an old Office document, such as doc or xls",
    (b"\x89PNG", b"\xff\xd8\xff"): "an image",
    (b"\xff\xff\xff\xff", b"ARROW1"): "an Arrow file",
    b"PAR1\x15": "a Parquet file",
}
_PLAIN_ENDINGS = ("", ".txt", ".text", ".md")
_FORMATS = "CSV, TSV, JSON, JSON Lines, Parquet, xlsx or plain text"


def open_table(source: DataSource, prose: bool = False) -> SourceTable:
    """The rows of anything but a built-in data set. As `prose`, plain text is one row."""
    given = source.dataset
    if not isinstance(given, str | os.PathLike):
        return read_object("dataset", given, source)
    name = os.fspath(given)
    if not name.strip():
        raise InputError(f"--dataset is empty; give a file or one of {', '.join(BUILT_IN)}")
    try:
        path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib raises for "~$lock.xlsx")
        is_folder = path.is_dir()
        if path.exists() and not is_folder:
            return _read_file(name, path, source, prose)
    except OSError as error:
        raise refusal(name, f"cannot be read ({error.strerror or first_line(error)})") from error
    if is_folder or (isinstance(given, str) and _is_hub_id(name)):
        from reslens.tasks.data.formats import hub_datasets

        return (
            hub_datasets.open_folder(name, path, source)
            if is_folder
            else hub_datasets.open_hub(name, source)
        )
    raise refusal(name, f"no such file{_hint(name, path)}")


def read_context(path: Path, encoding: str | None = None) -> str | list[Any]:
    """The passages of a file that is named as JSON. Any other is one text, and is not parsed."""
    name = str(path)
    try:
        data = _read_bytes(name, path)
    except OSError as error:
        raise refusal(name, f"cannot be read: {error.strerror}") from error
    if kind := _kind_without_text(data):
        raise refusal(name, f"is {kind}; save its text as a plain text file")
    text = _tidied(_decode(name, data, encoding))
    _refuse_lfs_pointer(name, text)
    if _ending_of(path) in _JSON_ENDINGS:
        return [value for _, value in json_values(name, text)]
    return text


def _kind_without_text(data: bytes) -> str | None:
    if data.startswith(b"PK\x03\x04") and b"word/document.xml" in data:
        return "a Word document (docx)"
    return next((kind for start, kind in _BINARY_KINDS.items() if data.startswith(start)), None)


def _refuse_lfs_pointer(name: str, text: str) -> None:
    if text.startswith("version https://git-lfs"):
        raise refusal(name, "is a Git LFS pointer; fetch the data with `git lfs pull`")


def _ending_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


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


def _read_file(name: str, path: Path, source: DataSource, prose: bool) -> SourceTable:
    """Content decides before the ending does, since files get renamed."""
    ending = _ending_of(path)
    if path.suffix.lower() == ".parquet":
        return read_parquet(name, path)  # in batches, so it may be of any size
    data = _read_bytes(name, path)
    if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
        return read_parquet(name, io.BytesIO(data))
    if data.startswith(b"PK\x03\x04"):
        from reslens.tasks.data.formats.workbook import read_workbook

        return read_workbook(name, data, source)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise refusal(name, "is an xls or password-protected workbook; save it as xlsx or CSV")
    if kind := _kind_without_text(data):
        raise refusal(name, f"is not {_FORMATS}, but {kind}")
    text = _decode(name, data, source.encoding)
    del data
    line_ends = _LINE_END.findall(text) if source.spans_column else []
    text = _tidied(text)
    if re.match(r"\s*<(!doctype html|html|\?xml)", text, re.IGNORECASE):
        raise refusal(name, f"is a web page or XML, not {_FORMATS}")
    _refuse_lfs_pointer(name, text)
    if ending in _JSON_ENDINGS or _JSON_START.match(text):
        return read_json(name, text, source)
    if prose and ending in _PLAIN_ENDINGS:
        return phrase_table(name, [(1, text)])
    return read_delimited(name, text, source, ending in _PLAIN_ENDINGS, line_ends)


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


def _decode(name: str, data: bytes, given: str | None) -> str:
    encoding = given or _detected_encoding(data)
    try:
        text = data.decode(encoding)
    except LookupError as error:
        raise refusal(name, f"--encoding {encoding!r} is not a known text encoding") from error
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        cause = (
            f"not valid {encoding.upper()}; save it as UTF-8, or name it as in --encoding cp1251"
        )
        raise refusal(name, cause, line) from error
    if text.count("\0", 0, 4096) > max(4, min(len(text), 4096) // 20):
        raise refusal(name, "holds binary data, not text in a known encoding")
    text = text.removeprefix("\ufeff").removesuffix("\x1a")
    if not (given or text.isascii() or encoding.lower().startswith("utf")):
        _tell_of_encoding(name, _LINE_END.sub("\n", text), encoding)
    return text


def _tidied(text: str) -> str:
    """With no Markdown fence, and every line end a newline."""
    if "\r" in text:
        text = _LINE_END.sub("\n", text)
    if fenced := _FENCED.fullmatch(text):
        return "\n" * text.count("\n", 0, fenced.start(1)) + fenced[1]  # line numbers stay
    return text


def _detected_encoding(data: bytes) -> str:
    # Among all encodings, a small Windows table is often taken for one of DOS or the old Mac.
    era = chardet.EncodingEra.MODERN_WEB
    guess = chardet.detect(data, encoding_era=era, max_bytes=len(data) + 1, prefer_superset=True)
    return guess["encoding"] or "utf-8"


def _tell_of_encoding(name: str, text: str, encoding: str) -> None:
    """With the first character that a wrong guess would have garbled, in its line."""
    first = next(index for index, character in enumerate(text) if not character.isascii())
    line_number = text.count("\n", 0, first) + 1
    line_start = text.rfind("\n", 0, first) + 1
    start = max(first - 40, line_start)
    shown = text[start : start + 100].partition("\n")[0]
    notice = f"{name} is not Unicode and was read as {encoding}. Line {line_number} reads “{shown}”"
    logging.getLogger(__name__).warning("%s; --encoding names another", visible(notice))
