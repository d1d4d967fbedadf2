"""Token ids as readable text, also where a character spans several tokens."""

import codecs
import re
from typing import Any

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
# Byte-level vocabularies write each byte as one character: itself, or the next one above 255.
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(_UNPRINTABLE)
}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class TokenText:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # SentencePiece drops the space before a text's first word, so tokens are read after this.
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False)
        self._anchor_length = len(self._decode([]))
        self._known: dict[int, bytes] = {}

    def __call__(self, *tokens: int) -> str:
        r"""The tokens' text. Bytes that make no character are written as `\xe6`."""
        return b"".join(map(self.bytes_of, tokens)).decode(errors="backslashreplace")

    def pieces(self, tokens: list[int], whole: bool = True) -> list[str]:
        """Each token's part of their text. A character belongs to the token that completes it."""
        decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        return [
            decoder.decode(self.bytes_of(token), final=whole and number == len(tokens))
            for number, token in enumerate(tokens, 1)
        ]

    def bytes_of(self, token: int) -> bytes:
        if token not in self._known:
            self._known[token] = self._look_up(token)
        return self._known[token]

    def _decode(self, tokens: list[int]) -> str:
        text: str = self._tokenizer.decode(
            self._anchor + tokens, skip_special_tokens=False, clean_up_tokenization_spaces=False
        )
        return text

    def _look_up(self, token: int) -> bytes:
        text = self._decode([token])[self._anchor_length :]
        if text and "\ufffd" not in text:
            return text.encode()
        name = self._tokenizer.convert_ids_to_tokens(token)
        if name is None:  # a row of the head beyond the tokenizer's vocabulary
            return f"<{token}>".encode()
        if match := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(match[1])
        if text and all(char in _BYTE_OF for char in name):
            return bytes(_BYTE_OF[char] for char in name)
        return text.encode()
