"""A number with its 95% interval, and how one is written."""

from typing import NamedTuple


class Estimate(NamedTuple):
    """With its 95% interval, unless a class lies in one group."""

    value: float
    low: float | None = None
    high: float | None = None

    @property
    def excludes_zero(self) -> bool:
        """Judged to three places, like a verdict."""
        if self.low is None or self.high is None:
            return False
        return round(self.low, 3) > 0 or round(self.high, 3) < 0


def interval_text(low: float, high: float, sign: str = "", places: int = 3) -> str:
    """With `sign="+"`, a positive end has its sign too."""
    return f"{end_text(low, sign, places)} to {end_text(high, sign, places)}"


def end_text(end: float, sign: str = "", places: int = 3) -> str:
    """An end just under 0 gets up to three more places, to show that it is."""
    for shown in range(places, places + 4):
        if round(end, shown) < 0:
            return f"{end:.{shown}f}"
    return f"{end:{sign}.{places}f}" if end < -_ROUNDING else f"{end:{sign}z.{places}f}"


_ROUNDING = 1e-12  # what arithmetic leaves of an exact 0
