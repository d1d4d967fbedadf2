"""Emoji as small pictures, since matplotlib cannot draw with the bitmap fonts that hold them."""

from functools import cache
from pathlib import Path

import numpy as np
from matplotlib import font_manager
from matplotlib.ft2font import FT2Font
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

# A bitmap font opens only at the sizes that it was drawn at.
_SIZES = {"NotoColorEmoji.ttf": 109, "Apple Color Emoji.ttc": 96}


@cache
def picture(character: str) -> NDArray[np.uint8] | None:
    """The character as a square RGBA image, if an installed colour font has it."""
    for characters, font in _fonts():
        if ord(character) in characters:
            side = int(1.2 * font.size)
            image, centre = Image.new("RGBA", (side, side), (255, 255, 255, 0)), side / 2
            pen = ImageDraw.Draw(image)
            pen.text((centre, centre), character, font=font, anchor="mm", embedded_color=True)
            return np.asarray(image) if image.getbbox() else None
    return None


@cache
def _fonts() -> list[tuple[set[int], ImageFont.FreeTypeFont]]:
    found = []
    for path in sorted(font_manager.findSystemFonts()):
        if size := _SIZES.get(Path(path).name):
            try:
                found.append((set(FT2Font(path).get_charmap()), ImageFont.truetype(path, size)))
            except (OSError, RuntimeError):
                continue  # this FreeType cannot read it, so the figure has code points
    return found
