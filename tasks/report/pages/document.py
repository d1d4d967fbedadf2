"""Filling a template into one HTML file that needs, and may load, nothing else."""

import base64
import hashlib
import json
from collections.abc import Mapping
from functools import cache, partial
from importlib.resources import files
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from jinja2 import Environment, FunctionLoader, StrictUndefined
from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup

from reslens.core.escaping import visible
from reslens.tasks.report import wording
from reslens.tasks.report.figures.palette import BANDS

# JSON for a single-quoted attribute.
embed = partial(htmlsafe_json_dumps, ensure_ascii=False, separators=(",", ":"), allow_nan=False)


@cache
def asset(name: str) -> str:
    return (files("reslens.tasks.report.pages") / "assets" / name).read_text(encoding="utf-8")


def bundle(*scripts: str) -> Markup:
    """The scripts in one scope of their own, after the palette that they share with Python."""
    bands = [[min(band.limit, 1e9), band.background, band.foreground] for band in BANDS]
    parts = [f'"use strict";\nconst BANDS = {json.dumps(bands)};', *map(asset, scripts)]
    return Markup("(() => {\n" + "\n".join(parts) + "})();")


def fill(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(**values)


def page(template: str, figures: Mapping[str, bytes], *scripts: str, **values: Any) -> bytes:
    """A whole page. Its policy lets the browser run our script alone, and fetch nothing."""
    script = bundle(*dict.fromkeys(["elements.js", "page.js", *scripts]))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    images = {
        name.removesuffix(".png"): Markup(base64.b64encode(content).decode())
        for name, content in figures.items()
        if name.endswith(".png")
    }
    return fill(template, script=script, script_hash=digest, images=images, **values).encode()


def flags_of(detections: pa.Table, summary: Mapping[str, Any]) -> dict[str, Any] | None:
    """What a page says of a detector. Format 1 kept only its flags, which bound its threshold."""
    if not len(detections):
        return None
    probability, flagged = detections["error_probability"], detections["flagged"]
    return {
        "count": pc.sum(flagged).as_py(),  # None where it has no threshold
        **dict.fromkeys(("threshold", "max_error", "dataset", "caveats")),
        **(summary.get("detector_source") or {}),
        "highest_passed": pc.max(probability.filter(pc.invert(flagged))).as_py(),
        "lowest_flagged": pc.min(probability.filter(flagged)).as_py(),
    }


def _inert(value: Any) -> Any:
    return visible(value, keep="\n\t") if type(value) is str else value


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FunctionLoader(asset),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_inert,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(bands=BANDS, stylesheet=lambda name: Markup(asset(name)))
    environment.filters.update(wording.FILTERS)
    return environment
