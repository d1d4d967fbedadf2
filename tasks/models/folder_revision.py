"""The revision of a model in a folder: a hash of the names and contents of its own files."""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from reslens.core.errors import InputError
from reslens.core.files import cache_folder, is_detector_file, is_lens_file, replacing

_MODEL_SUFFIXES = {".safetensors", ".bin", ".model", ".jinja", ".tiktoken"}
# Users' data, notes and scripts have these too, so the name decides.
_SHARED_SUFFIXES = {".json", ".txt", ".py"}
_MODEL_NAMES = re.compile(
    r"""
    # What transformers and peft read.
    config | tokenizer | _tokens | vocab | merges | template | processor | \.index\.
    | ^(tekken|params|emoji|dict|normalizer|byte_maps|word_shape|word_pronunciation)\.
    # What trainers and publishers save with a model. Released revisions include these.
    | ^trainer_ | args\. | ^(all|train|eval|test|predict)_results\. | ^zero_to_fp32\.
    | ^(licen[cs]e|notice|requirements|modules)\b
    """,
    re.VERBOSE | re.IGNORECASE,
)


def folder_revision(folder: Path) -> str:
    try:
        has_code = _has_code(folder)
        return _hash_files(path for path in _candidates(folder) if _is_models(path, has_code))
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error


def released_folder_revision(folder: Path) -> str:
    """The first releases also hashed users' files, and their lenses and detectors name that."""
    try:
        return _hash_files(_candidates(folder))
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from error


def _candidates(folder: Path) -> list[Path]:
    suffixes = _MODEL_SUFFIXES | _SHARED_SUFFIXES
    return sorted(path for path in folder.iterdir() if path.suffix in suffixes and path.is_file())


def _has_code(folder: Path) -> bool:
    """Whether the model or its tokenizer comes with code, which may read any file."""
    configs = [folder / "config.json", folder / "tokenizer_config.json"]
    return any(path.is_file() and b'"auto_map"' in path.read_bytes() for path in configs)


def _is_models(path: Path, has_code: bool) -> bool:
    if path.suffix in _SHARED_SUFFIXES and not has_code and not _MODEL_NAMES.search(path.name):
        return False
    return not is_detector_file(path) and not is_lens_file(path)


def _hash_files(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        digest.update(os.fsencode(path.name) + _hash_file(path))
    return digest.hexdigest()


def _hash_file(path: Path) -> bytes:
    """Weights take minutes to read, so a hash is cached for as long as its file is untouched."""
    status = path.stat()
    stamp = json.dumps([str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    cache_file = cache_folder() / "file-hashes" / hashlib.sha256(stamp.encode()).hexdigest()
    with suppress(OSError):
        if cached := cache_file.read_bytes():
            return cached
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    with suppress(OSError), replacing(cache_file) as scratch:  # without it, it only takes longer
        scratch.write_bytes(digest)
    return digest
