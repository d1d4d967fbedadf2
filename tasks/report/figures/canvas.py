"""The look that all figures share, their fixed layout, and their rendering to PNG and PDF."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import FixedLocator, LogLocator, MaxNLocator, NullLocator, StrMethodFormatter

from reslens.tasks.report.figures import fonts
from reslens.tasks.report.palette import GRID, INK, MUTED
from reslens.tasks.report.wording import size_label

DPI = 200
QUARTERS = [0, 0.25, 0.5, 0.75, 1]  # the ticks of a share
_STYLE: dict[Any, Any] = {
    "font.family": fonts.MAIN_FAMILY,
    "font.size": 8,
    "text.color": INK,
    "text.parse_math": False,
    "axes.titlesize": 9,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,  # a fixed place spares a layout pass over every tick
    "axes.labelcolor": INK,
    "axes.edgecolor": MUTED,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.unicode_minus": False,  # as the pages write it
    "axes.axisbelow": True,
    "grid.color": GRID,
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.4,
    "legend.edgecolor": "none",
    "legend.framealpha": 0.75,
    "legend.fontsize": 7.5,
    "image.composite_image": False,
    "legend.borderaxespad": 0.2,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "xtick.major.size": 2.5,
    "ytick.major.size": 2.5,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
}


class NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook shows a plain Figure only once pyplot has been used."""
        png = io.BytesIO()
        self.savefig(png, format="png", dpi=130)
        return png.getvalue()


@contextmanager
def _styled() -> Iterator[None]:
    """Our style on matplotlib's defaults. The user's own settings return afterwards."""
    with matplotlib.style.context(_STYLE, after_reset=True):
        yield


def drawn(draw: Callable[..., Figure], *arguments: Any) -> Figure:
    """The figure that `draw(*arguments)` makes, in our style and with fonts for its text."""
    with _styled():
        figure = draw(*arguments)
        _choose_fonts(figure)
    return figure


def render(name: str, draw: Callable[..., Figure], *arguments: Any) -> dict[str, bytes]:
    """The files `name`.png and `name`.pdf of the figure that `draw(*arguments)` makes."""
    png, pdf = io.BytesIO(), io.BytesIO()
    with _styled():
        figure = draw(*arguments)
        uses_fallback = _choose_fonts(figure, fonts.for_ascii())
        signature = f"reslens {name}"  # by which a later report knows the file as one to replace
        fast_compression = {"compress_level": 4}
        figure.savefig(
            png,
            format="png",
            dpi=DPI,
            pil_kwargs=fast_compression,
            metadata={"Software": signature},
        )
        # Publishers ask for TrueType, but an OpenType font embedded as such is a faulty PDF.
        font_type = 3 if uses_fallback else 42
        with matplotlib.rc_context({"pdf.fonttype": font_type}):
            figure.savefig(
                pdf, format="pdf", dpi=DPI, metadata={"CreationDate": None, "Creator": signature}
            )
    return {f"{name}.png": png.getvalue(), f"{name}.pdf": pdf.getvalue()}


def _choose_fonts(figure: Figure, ascii_font: str | None = None) -> bool:
    """Give each text the fonts that it needs. Returns whether any needs more than the main one."""
    uses_fallback = False
    for artist in figure.findobj(Text):
        text = fonts.printable(artist.get_text())
        artist.set_text(text)
        if text.isascii():
            artist.get_fontproperties().set_file(ascii_font)
        elif fonts.needs_fallback(text):
            artist.set_fontfamily(fonts.families())
            uses_fallback = True
    return uses_fallback


def place(figure: Figure, left: float, bottom: float, width: float, height: float) -> Axes:
    """Axes at a place given in inches."""
    full_width, full_height = figure.get_size_inches()
    return figure.add_axes(
        (left / full_width, bottom / full_height, width / full_width, height / full_height)
    )


def panels(count: int, width: float, height: float, below: float = 0) -> tuple[Figure, list[Axes]]:
    """A row of `count` panels, each `width` by `height` inches with its labels.

    `below` leaves that many inches under them, for a legend.
    """
    figure = Figure((count * width, height + below))
    row = [
        place(figure, index * width + 0.58, below + 0.46, width - 0.74, height - 0.76)
        for index in range(count)
    ]
    return figure, row


def label(axes: Axes, title: str, x: str, y: str) -> None:
    """Name a panel and its axes. Only the y label has to make way for its ticks' width."""
    axes.set_title(title)
    axes.set_xlabel(x)
    axes.set_ylabel(y, labelpad=3)
    axes.xaxis.set_label_coords(0.5, -0.26 / _height_in_inches(axes))
    axes.grid(axis="y")


def legend_below(axes: Axes, columns: int = 1, title: str | None = None) -> None:
    """Under the x label, where it hides no data. `legend_height` gives the room that it takes."""
    anchor = (-0.1, -0.42 / _height_in_inches(axes))
    axes.legend(
        loc="upper left",
        bbox_to_anchor=anchor,
        ncols=columns,
        title=title,
        title_fontsize=7,
        fontsize=7,
        alignment="left",
        labelspacing=0.3,
        columnspacing=0.8,
        handletextpad=0.4,
    )


def legend_height(lines: int) -> float:
    return 0.135 * lines + 0.06


def _height_in_inches(axes: Axes) -> float:
    return axes.bbox.height / axes.figure.dpi


def note(axes: Axes, text: str) -> None:
    """Say, in place of a plot, why there is none."""
    axes.grid(False)
    axes.set(xticks=[], yticks=[])
    axes.text(0.5, 0.5, text, ha="center", va="center", color=MUTED, transform=axes.transAxes)


def layer_axis(axes: Axes, n_layers: int) -> None:
    axes.set_xlim(0, max(n_layers, 1))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 4, 5, 10]))


def log_axis(axes: Axes, smallest: float, largest: float) -> None:
    """An x axis of counts, such as tokens or parameters."""
    axes.set(xscale="log", xlim=(smallest, largest))
    span = largest / smallest
    ticks_in_a_decade: list[float]
    if span < 5:
        ticks_in_a_decade = [1, 1.5, 2, 3, 5, 7]
    elif span < 50:
        ticks_in_a_decade = [1, 2, 5]
    else:
        ticks_in_a_decade = [1]
    axes.xaxis.set_major_locator(LogLocator(subs=ticks_in_a_decade))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(lambda size, _: size_label(size))


def nats_axis(axes: Axes, highest: float) -> None:
    """Linear near 0 and logarithmic above, since layer 0 can be fifty times the last layer."""
    axes.set_yscale("asinh", linear_width=1)
    axes.yaxis.set_major_locator(FixedLocator([0, 1, 2, 5, 10, 20, 50, 100, 200, 500, 1000]))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.set_ylim(0, max(highest * 1.15, 1))


def heading(figure: Figure, title: str, subtitle: str) -> None:
    """Two lines at the top left, which take half an inch."""
    width, height = figure.get_size_inches()
    for text, size, drop, colour in ((title, 10, 0.24, INK), (subtitle, 8, 0.42, MUTED)):
        line = fonts.fit(text, size, width - 0.3)
        figure.text(0.15 / width, 1 - drop / height, line, size=size, color=colour)
