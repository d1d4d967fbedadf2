"""Finding an installed font for each character of users' text, or a picture for an emoji."""

from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import matplotlib
import numpy as np
from fontTools import subset
from matplotlib import font_manager
from matplotlib.font_manager import FontProperties
from matplotlib.ft2font import FT2Font
from matplotlib.textpath import text_to_path
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from reslens.core.escaping import visible
from reslens.core.files import cache_folder, replacing

MAIN_FAMILY = "DejaVu Sans"  # ships with matplotlib
POINTS_PER_INCH = 72
_LONGEST_LINE = 400  # characters; no figure has room for more, and measuring them is slow
# Last Resort draws a box for every character; the others put symbols at letters' code points.
_MISLEADING = ("Last Resort", ".LastResort", "LastResort", "cm", "STIXNonUnicode", "STIXSize")
# A bitmap font opens only at the sizes that it was drawn at.
_EMOJI_SIZES = {"NotoColorEmoji.ttf": 109, "Apple Color Emoji.ttc": 96}


def printable(text: str) -> str:
    """`text` with control characters escaped, and a code point wherever no font has the glyph.

    An emoji that is drawn as a picture leaves a gap one em wide.
    """
    return "".join(map(_printable, visible(text, keep="\n")))


def is_picture(character: str) -> bool:
    if character.isascii() or _family_of(character):
        return False
    return picture(character) is not None


def families(text: str) -> list[str]:
    """The font families that `text` needs, the main one first."""
    needed = [MAIN_FAMILY]
    for character in text.replace("\n", ""):
        family = _family_of(character)
        if family and family not in needed:
            needed.append(family)
    return needed


@lru_cache(maxsize=4096)
def width(text: str, size: float) -> float:
    """The width, in inches, of one line at `size` points."""
    text = printable(text)
    font = FontProperties(family=families(text), size=size)

    def points(line: str) -> float:
        return float(text_to_path.get_text_width_height_descent(line, font, ismath=False)[0])

    # Between two bars, since the measure is of ink and would miss a gap at either end.
    return (points(f"|{text}|") - points("||")) / POINTS_PER_INCH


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
    whole = str(_font(MAIN_FAMILY).fname)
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


def is_truetype(family: str) -> bool:
    """Whether matplotlib can embed the family in a PDF as TrueType."""
    return str(_font(family).fname).lower().endswith(".ttf")


def _printable(character: str) -> str:
    if character == "\n" or _family_of(character):
        return character
    return "\N{EM SPACE}" if is_picture(character) else f"⟨U+{ord(character):04X}⟩"


@cache
def _family_of(character: str) -> str | None:
    if character == "\ufffd":
        return None
    for family in _installed():
        if _font(family).get_char_index(ord(character)):
            return family
    return None


@cache
def _installed() -> list[str]:
    """The families to try: ours, then those that look most like it."""
    names = {
        entry.name
        for entry in font_manager.fontManager.ttflist
        if entry.weight == 400 and entry.style == "normal"
        if not entry.name.startswith(_MISLEADING)
    }
    ranked = sorted(names, key=lambda name: ("Sans" not in name, "Mono" in name, name))
    return [MAIN_FAMILY, *ranked]


@cache
def _font(family: str) -> FT2Font:
    return font_manager.get_font(font_manager.findfont(FontProperties(family=[family])))


@cache
def picture(character: str) -> NDArray[np.uint8] | None:
    """An emoji as a square RGBA image, since matplotlib cannot draw with bitmap fonts."""
    for characters, font in _emoji_fonts():
        if ord(character) in characters:
            side = int(1.2 * font.size)
            centre = side / 2
            image = Image.new("RGBA", (side, side), (255, 255, 255, 0))
            pen = ImageDraw.Draw(image)
            pen.text((centre, centre), character, font=font, anchor="mm", embedded_color=True)
            return np.asarray(image) if image.getbbox() else None
    return None


@cache
def _emoji_fonts() -> list[tuple[set[int], ImageFont.FreeTypeFont]]:
    """Each with the code points that it draws."""
    fonts = []
    for path in sorted(font_manager.findSystemFonts()):
        size = _EMOJI_SIZES.get(Path(path).name)
        if size is None:
            continue
        try:
            fonts.append((set(FT2Font(path).get_charmap()), ImageFont.truetype(path, size)))
        except (OSError, RuntimeError):
            continue  # this FreeType cannot read it, so the figure has code points
    return fonts
