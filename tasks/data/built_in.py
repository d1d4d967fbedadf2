"""The data sets that have a name: the bundled idioms and three views of EPIE."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from importlib import resources
from pathlib import Path

from reslens.core.errors import InputError, ReslensError, first_line
from reslens.core.files import cache_folder
from reslens.tasks.data.source import SourceTable, phrase_table

# EPIE states no licence, so it is fetched from its authors and never shipped.
REPOSITORY = "prateeksaxena2809/EPIE_Corpus"
COMMIT = "cb6007e088d8abd8b3a8cf33b2deed188436f078"
ADDRESS = f"https://raw.githubusercontent.com/{REPOSITORY}/{COMMIT}"

SHA256 = {
    "Static_idioms.txt": "a7743d2a06384d132240002eca644c1af439ccb6ddd0c0b0791819c6218b5d5f",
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
_GET_A_COPY = f"set RESLENS_EPIE_DIR to a copy of github.com/{REPOSITORY} at commit {COMMIT[:7]}"

_JOINS_LEFT = re.compile(r"[,.;:?!%)\]}’”]+|'(s|re|d|m|ve|ll|t)?|n'?t", re.IGNORECASE)
_JOINS_RIGHT = frozenset("([{‘“")
_SPLIT_WORDS = {("got", "ta"), ("gon", "na"), ("wan", "na")}


def built_in_table(name: str) -> SourceTable:
    if name == "idioms":
        text = resources.files("reslens.tasks.data").joinpath("idioms.txt").read_text("utf-8")
        lines = enumerate(text.splitlines(), 1)
        phrases = [(number, line) for number, line in lines if not line.startswith("#")]
        return phrase_table(name, phrases)
    if name == "epie":
        return phrase_table(name, enumerate(_epie_lines("Static_idioms.txt"), 1))
    formal = name == "epie-formal"
    columns = ["prompt", "answer", "group"]
    if formal:
        columns.append("idiomatic")
    return SourceTable(name, columns, enumerate(_sentences(formal), 1))


def _sentences(formal: bool) -> Iterator[list[str | bool]]:
    """Each sentence up to its idiom's last word. Of two idioms in a sentence, the first."""
    kind = "Formal" if formal else "Static"
    parts = ["Words", "Tags", "Candidates"]
    if formal:
        parts.append("Labels")
    files = [_epie_lines(f"{kind}_Idioms_Corpus/{kind}_Idioms_{part}.txt") for part in parts]
    for sentence, tag_line, idiom, *labels in zip(*files, strict=True):
        words, tags = sentence.split(), tag_line.split()
        last = tags.index("B-IDIOM")
        while last + 1 < len(tags) and tags[last + 1] == "I-IDIOM":
            last += 1
        yield [detokenize(words[:last]), words[last], idiom, *(label == "1" for label in labels)]


def detokenize(tokens: Iterable[str]) -> str:
    """Without the spaces around punctuation and clitics. A straight quote opens, then closes."""
    parts: list[str] = []
    previous, after_opening, in_quotes = "", True, False
    for token in tokens:
        if token == '"':
            closes, opens = in_quotes, not in_quotes
            in_quotes = not in_quotes
        else:
            closes = bool(_JOINS_LEFT.fullmatch(token)) or (previous.lower(), token) in _SPLIT_WORDS
            opens = token in _JOINS_RIGHT
        parts.append(token if closes or after_opening else f" {token}")
        previous, after_opening = token, opens
    return "".join(parts)


def _epie_lines(file: str) -> list[str]:
    """The lines of one of the corpus's files: from `$RESLENS_EPIE_DIR`, the cache or GitHub."""
    local = os.environ.get("RESLENS_EPIE_DIR")
    path = Path(local).expanduser() / file if local else _fetched(file)
    try:
        data = path.read_bytes().replace(b"\r\n", b"\n")  # as git checks out on Windows
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; {_GET_A_COPY}, or unset it") from error
    if hashlib.sha256(data).hexdigest() != SHA256[file]:
        raise InputError(f"{path}: its SHA-256 is not EPIE's; {_GET_A_COPY}, or unset it")
    return [line.strip() for line in data.decode().removesuffix("\n").split("\n")]


def _fetched(file: str) -> Path:
    import pooch  # slow to import

    url, path = f"{ADDRESS}/{file}", cache_folder() / "epie" / COMMIT / file
    try:
        return Path(pooch.retrieve(url, SHA256[file], path.name, path.parent))
    except (OSError, ValueError) as error:
        raise ReslensError(
            f"Could not download {url} into the cache ($RESLENS_CACHE): {first_line(error)}.\n"
            f"Try again, or {_GET_A_COPY}. --dataset idioms needs no download."
        ) from error
