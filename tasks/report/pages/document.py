"""Filling a template into one HTML file that needs, and may load, nothing else."""

import base64
import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files

from jinja2 import Environment, FunctionLoader, StrictUndefined
from jinja2.utils import htmlsafe_json_dumps
from markupsafe import Markup

from reslens.core.escaping import visible
from reslens.tasks.report import wording
from reslens.tasks.report.pages import explanations
from reslens.tasks.report.palette import BANDS

_COMMON_SCRIPTS = ("elements.js", "numbers.js", "address.js")
_NO_LIMIT = 1e9  # JSON has no infinity


def page(
    template: str, figures: Mapping[str, bytes], scripts: Sequence[str] = (), **values: object
) -> bytes:
    """A whole page. Its policy lets the browser run our script alone, and fetch nothing."""
    script = _bundle([*scripts, "narrow_screen.js"])
    script_hash = _base64(hashlib.sha256(script.encode()).digest())
    images = {
        name.removesuffix(".png"): Markup(_base64(content))
        for name, content in figures.items()
        if name.endswith(".png")
    }
    return fill(template, script=script, script_hash=script_hash, images=images, **values).encode()


def fragment(view: Markup, scripts: Sequence[str]) -> str:
    """For a notebook. It has no ids and no global names, and its styles reach nothing outside."""
    return fill("fragment.html", view=view, script=_bundle(scripts))


def fill(template: str, **values: object) -> str:
    return _environment().get_template(template).render(**values)


def embed(data: object) -> Markup:
    """JSON for a single-quoted attribute."""
    return htmlsafe_json_dumps(data, ensure_ascii=False, separators=(",", ":"), allow_nan=False)


def _bundle(scripts: Sequence[str]) -> Markup:
    """The scripts in one scope of their own, after the palette that they share with Python."""
    bands = [band._replace(limit=min(band.limit, _NO_LIMIT))._asdict() for band in BANDS]
    parts = ['"use strict";', f"const BANDS = {json.dumps(bands)};"]
    parts += [_asset(name) for name in (*_COMMON_SCRIPTS, *scripts)]
    return Markup("(() => {\n" + "\n".join(parts) + "})();")


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


@cache
def _asset(name: str) -> str:
    return (files("reslens.tasks.report.pages") / "assets" / name).read_text(encoding="utf-8")


def _without_control_characters(value: object) -> object:
    """Applied to all that a template prints. Markup is ours, and is left alone."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return visible(value, keep="\n\t")
    return value


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FunctionLoader(_asset),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_without_control_characters,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        bands=BANDS,
        stylesheet=lambda name: Markup(_asset(name)),
        describe_task=explanations.describe_task,
        describe_setting=explanations.describe_setting,
        describe_grading_name=explanations.describe_grading_name,
        count_reasons=explanations.count_reasons,
    )
    environment.filters.update(
        number=wording.number,
        percent=wording.percent,
        nats=wording.nats,
        interval=wording.interval,
        counted=wording.counted,
        thousands="{:,}".format,
        size=wording.size_label,
        layer_ranges=wording.layer_ranges,
        enumerated=wording.enumerated,
        excerpt=wording.excerpt,
        setting=wording.setting,
        signal_title=wording.signal_title,
        capitalised=wording.capitalised,
        short=wording.last_part,
    )
    return environment
