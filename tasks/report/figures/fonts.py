"""The fonts of users' text in a figure, and how wide it is in them."""

from contextlib import suppress
from functools import cache, lru_cache

import matplotlib
from fontTools import subset
from matplotlib import font_manager
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from reslens.core.escaping import visible
from reslens.core.files import cache_folder, replacing

MAIN_FAMILY = "DejaVu Sans"  # ships with matplotlib
_POINTS_PER_INCH = 72
_LONGEST_LINE = 400  # characters; no figure has room for more, and measuring them is slow
# How the names of fonts for other scripts and for emoji start, on Linux, macOS and Windows.
_FALLBACKS = (
    *("Noto Sans", "Noto Emoji", "Symbola", "WenQuanYi", "Droid Sans Fallback"),
    *("Arial Unicode", "Hiragino Sans", "Apple SD Gothic"),
    *("Segoe UI", "Microsoft YaHei", "Yu Gothic", "Malgun Gothic", "Nirmala UI", "Leelawadee UI"),
)


@cache
def families() -> list[str]:
    """For `font.family`: matplotlib takes each character from the first that has it."""
    installed = {font.name for font in font_manager.fontManager.ttflist}
    return [MAIN_FAMILY, *sorted(name for name in installed if name.startswith(_FALLBACKS))]


def printable(text: str) -> str:
    """`text` with control characters escaped, and a code point wherever no font has the glyph."""
    return "".join(
        character if _has_glyph(character) else f"⟨U+{ord(character):04X}⟩"
        for character in visible(text, keep="\n")
    )


def needs_fallback(text: str) -> bool:
    return any(
        ord(character) not in _characters_of(MAIN_FAMILY) for character in text if character != "\n"
    )


def _has_glyph(character: str) -> bool:
    if character == "\ufffd":  # its glyph would look like a fault of the figure
        return False
    return character == "\n" or any(ord(character) in _characters_of(name) for name in families())


@cache
def _characters_of(family: str) -> frozenset[int]:
    return frozenset(font_manager.get_font(_file_of(family)).get_charmap())


def _file_of(family: str) -> str:
    return font_manager.findfont(FontProperties(family=[family]))


@lru_cache(maxsize=4096)
def width(text: str, size: float) -> float:
    """The width, in inches, of one line at `size` points."""
    text = printable(text)
    font = FontProperties(family=families() if needs_fallback(text) else MAIN_FAMILY, size=size)

    def points(line: str) -> float:
        return float(text_to_path.get_text_width_height_descent(line, font, ismath=False)[0])

    # Between two bars, since the measure is of ink and would miss a gap at either end.
    return (points(f"|{text}|") - points("||")) / _POINTS_PER_INCH


def fit(text: str, size: float, inches: float) -> str:
    """`text` on one line, ending in an ellipsis if it is wider than `inches`."""
    line = visible(text)
    kept = line[:_LONGEST_LINE]
    while True:
        shown = line if kept == line else kept + "…"
        needed = width(shown, size)
        if needed <= inches or not kept:
            return shown
        kept = kept[: int(len(kept) * inches / needed)]


@cache
def for_ascii() -> str:
    """A file of the main font's ASCII alone. Each PDF parses the font that it embeds, slowly."""
    whole = str(_file_of(MAIN_FAMILY))
    path = cache_folder() / "fonts" / f"ascii-{matplotlib.__version__}.ttf"
    with suppress(OSError):  # without a cache it only takes longer
        if not path.exists():
            options = subset.Options(
                layout_features=[], legacy_kern=True, name_IDs=["*"], notdef_outline=True
            )
            options.drop_tables += ["GSUB", "GPOS", "GDEF", "MATH", "FFTM"]
            subsetter = subset.Subsetter(options)
            subsetter.populate(unicodes=range(128))
            with subset.load_font(whole, options) as font, replacing(path) as scratch:
                subsetter.subset(font)
                font.save(scratch)
        return str(path)
    return whole
