"""From a file's bytes to its text."""

import codecs
import logging
import re
from collections.abc import Iterator

from reslens.core.escaping import visible
from reslens.tasks.data.table import refusal

_MARKS = (  # UTF-32's little-endian mark starts like UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)

# Nearly any bytes decode as Windows-1252, so the result has to look like a Western language.
_NOT_WESTERN = re.compile(
    r"""[\ufffdƒ‚ˆ˜¤¦¨¬¯¸]             # undefined, or rare but common in other encodings
      | [^\x00-\x7f\xa0‘’“”«»–—…•]{4}  # whole words of another script
      | (?<![A-Za-z])[À-ÿ]{3}(?![A-Za-z])
      | [a-z][À-ÖØ-ÞŠŽŒŸ]              # a capital inside a word, as from Mac Roman
      | [a-z][¡-¬±-³¹-º¼-¿‡ˆ‰][a-z]    # a symbol inside a word, as from Windows-1250
      | [ÂÃ][^\x00-\x7fÀ-ÿ] | â€       # some lines are UTF-8
    """,
    re.VERBOSE,
)
_FENCED = re.compile(r"\s*```\w*[ \t]*\n(.*\n)```\s*", re.DOTALL)


def decode(name: str, data: bytes, encoding: str | None) -> str:
    """The text, with no byte order mark or Markdown fence, and every line end a newline."""
    known = next((codec for mark, codec in _MARKS if data.startswith(mark)), None)
    known = known or encoding or _unmarked_utf16(data)
    try:
        text = data.decode(known or "utf-8")
    except LookupError as error:
        raise refusal(name, f"--encoding {known!r} is not a known text encoding") from error
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(known or "utf-8", "replace").count("\n") + 1
        text = data.decode("cp1252", "replace")
        if known or _NOT_WESTERN.search(text):
            cause = (
                f"not valid {(known or 'utf-8').upper()}; save the file as UTF-8, or name its "
                "encoding, as in --encoding cp1251 or --encoding shift_jis"
            )
            raise refusal(name, cause, line) from error
        logging.getLogger(__name__).warning(
            "%s is not UTF-8 and was read as Windows-1252; --encoding names another", visible(name)
        )
    if text.count("\0", 0, 4096) > max(4, min(len(text), 4096) // 20):
        raise refusal(name, "holds binary data, not text in a known encoding")
    text = text.removeprefix("\ufeff").removesuffix("\x1a")
    if "\r" in text:
        text = re.sub(r"\r{0,2}\n|\r", "\n", text)
    if fenced := _FENCED.fullmatch(text):
        return "\n" * text.count("\n", 0, fenced.start(1)) + fenced[1]  # line numbers stay
    return text


def lines_of(text: str) -> Iterator[str]:
    """Lines with their ends. Unlike `splitlines`, it is lazy and breaks at newlines alone."""
    return (found[0] for found in re.finditer(r"[^\n]+\n?|\n", text))


def _unmarked_utf16(data: bytes) -> str | None:
    even, odd = data[:200:2], data[1:200:2]
    for high, low, codec in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if high.count(0) > len(high) / 2 and low.count(0) < len(low) / 10:
            return codec
    return None
