"""The EPIE corpus states no licence, so it is fetched from its authors and never shipped."""

import hashlib
import http.client
import logging
import os
import urllib.request
from pathlib import Path

from reslens.core.errors import InputError, ReslensError, first_line
from reslens.core.files import cache_folder, replacing

REPOSITORY = "prateeksaxena2809/EPIE_Corpus"
COMMIT = "cb6007e088d8abd8b3a8cf33b2deed188436f078"
ADDRESS = f"https://raw.githubusercontent.com/{REPOSITORY}/{COMMIT}"

SHA256 = {
    "Static_idioms.txt": ("a7743d2a06384d132240002eca644c1af439ccb6ddd0c0b0791819c6218b5d5f"),
    "Formal_Idioms_Corpus/Formal_Idioms_Candidates.txt": (
        "8ad68e5216ffdaca00ae12ead9bf7020afafad157253882d1fd018931991af0c"
    ),
    "Formal_Idioms_Corpus/Formal_Idioms_Labels.txt": (
        "a9c315c98301ec7c1efc5031891eb09f6316f5a6d3f5dc228062dc0b76b8afb3"
    ),
    "Formal_Idioms_Corpus/Formal_Idioms_Tags.txt": (
        "fb51e7ad96da88744039c9340ce80378bd81b49855c03302ef6bac6bbf6a23b3"
    ),
    "Formal_Idioms_Corpus/Formal_Idioms_Words.txt": (
        "23677be596990b24f07f53006482317db921ac6c70e06a419b99154f6bccfda2"
    ),
    "Static_Idioms_Corpus/Static_Idioms_Candidates.txt": (
        "d1811b26daefb62b71aaf8bb16652e262bc75ca75e00460f9f52c2f330f59048"
    ),
    "Static_Idioms_Corpus/Static_Idioms_Tags.txt": (
        "44a2cfeac41037b54a1b531efb524e8a3fcfd07e9bde7fce06e16bde26b91a34"
    ),
    "Static_Idioms_Corpus/Static_Idioms_Words.txt": (
        "8be2b704c6f78f8a204cd1b28856f4e7a760c31266a457820b605c8ffff1ce5e"
    ),
}

_MAX_BYTES = 2**23  # the largest file has 3.3 MB
_TIMEOUT_SECONDS = 30
_GET_A_COPY = f"set RESLENS_EPIE_DIR to a copy of github.com/{REPOSITORY} at commit {COMMIT[:7]}"


def epie_lines(file: str) -> list[str]:
    """The lines of one of the corpus's files: from `$RESLENS_EPIE_DIR`, the cache or GitHub."""
    local = os.environ.get("RESLENS_EPIE_DIR")
    data = _read_local(Path(local).expanduser(), file) if local else _read_cached(file)
    return [line.strip() for line in data.decode().removesuffix("\n").split("\n")]


def _is_intact(file: str, data: bytes) -> bool:
    return hashlib.sha256(data).hexdigest() == SHA256[file]


def _read_local(folder: Path, file: str) -> bytes:
    path = folder / file
    try:
        data = path.read_bytes().replace(b"\r\n", b"\n")  # as git checks out on Windows
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; {_GET_A_COPY}, or unset it") from error
    if not _is_intact(file, data):
        raise InputError(f"{path}: its SHA-256 is not EPIE's; {_GET_A_COPY}, or unset it")
    return data


def _read_cached(file: str) -> bytes:
    path = cache_folder() / "epie" / COMMIT / file
    if os.access(path, os.R_OK) and _is_intact(file, data := path.read_bytes()):
        return data
    data = _download(file)
    try:
        with replacing(path) as scratch:
            scratch.write_bytes(data)
    except OSError as error:
        logging.getLogger(__name__).warning(
            "EPIE was not cached (%s); RESLENS_CACHE names another folder", first_line(error)
        )
    return data


def _download(file: str) -> bytes:
    url = f"{ADDRESS}/{file}"
    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as reply:
            data: bytes = reply.read(_MAX_BYTES)
            cause = "the reply was cut off" if reply.length else "its SHA-256 is not EPIE's"
    except (OSError, http.client.HTTPException) as error:
        data, cause = b"", first_line(error)
    if not _is_intact(file, data):
        raise ReslensError(
            f"Could not download {url}: {cause}.\n"
            f"Try again, or {_GET_A_COPY}. --dataset idioms needs no download."
        )
    return data
