"""A name as text in LaTeX."""

import re
import unicodedata

MAX_NAME = 200  # characters; TeX cannot measure a much wider box
_SIGNS = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    **{sign: "\\" + sign for sign in "&%$#_{}"},
    # After the end of a row [ and * would be arguments, and ` forms ligatures.
    **{sign: "{" + sign + "}" for sign in "[*`"},
}
# The accents that every font encoding has.
_ACCENT_COMMANDS = {
    "\N{COMBINING GRAVE ACCENT}": "`",
    "\N{COMBINING ACUTE ACCENT}": "'",
    "\N{COMBINING CIRCUMFLEX ACCENT}": "^",
    "\N{COMBINING TILDE}": "~",
    "\N{COMBINING MACRON}": "=",
    "\N{COMBINING BREVE}": "u",
    "\N{COMBINING DOT ABOVE}": ".",
    "\N{COMBINING DIAERESIS}": '"',
    "\N{COMBINING RING ABOVE}": "r",
    "\N{COMBINING DOUBLE ACUTE ACCENT}": "H",
    "\N{COMBINING CARON}": "v",
    "\N{COMBINING CEDILLA}": "c",
}


def latex_text(text: str) -> str:
    """In ASCII, which every engine sets. A letter that pdfLaTeX lacks becomes its code point."""
    text = unicodedata.normalize("NFC", text)
    if len(text) > MAX_NAME:
        half = MAX_NAME // 2
        text = f"{text[:half]}...{text[-half:]}"
    escaped = "".join(_escape(character) for character in text)
    return re.sub("-(?=-)", "-{}", escaped)  # or hyphens in a row would be set as a dash


def _escape(character: str) -> str:
    if character.isascii():
        return _SIGNS.get(character, character)
    decomposed = unicodedata.normalize("NFD", character)
    letter, accent = decomposed[0], decomposed[1:]
    if letter.isascii() and letter.isalpha() and accent in _ACCENT_COMMANDS:
        return "\\" + _ACCENT_COMMANDS[accent] + "{" + letter + "}"
    return "{[}" + f"U+{ord(character):04X}]"
