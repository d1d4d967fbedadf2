"""Small runs with chosen texts and numbers."""

from dataclasses import replace

import pyarrow as pa
import pytest

from reslens.storage.records import DETECTIONS, SCORES, table_of
from reslens.storage.run_summary import DetectorSource, RunSummary
from reslens.tasks.analysis.analyse import analyse
from reslens.tasks.report.compared_runs import Compared
from reslens.tasks.report.pages.run_page import run_page
from tests.synthetic import synthetic_run

AWKWARD = [
    "</script><script>window.ran=1</script>",
    "<img src=x onerror='window.ran=1'>",
    "$x$",
    "$\\frac{$",
    "[bold]",
    "=1+1",
    "'); DROP",
    '{0} {{ 7*7 }} "&amp;',
    "\x1b[31m",
    "東京 🙂",
]
PHONE = {"viewport": {"width": 390, "height": 700}, "has_touch": True}
SCREENS = pytest.mark.parametrize("screen", [{}, PHONE], ids=["desktop", "phone"])
_FIGURES = ("cross_entropy_by_layer", "final_distribution", "roc", "diagnostics", "sentence_roc")
BLANK = {f"{name}.png": b"" for name in _FIGURES}


def page_of(run):
    """A run's page without its figures, which are slow to draw."""
    return run_page(run, analyse(run), BLANK)


def column(page, number):
    return page.locator(f"#list tbody td:nth-child({number})").all_text_contents()


def hits(page):
    """The texts that a search has highlighted."""
    return page.evaluate("[...CSS.highlights.get('hit')].map(String)")


def assert_readable(page):
    """Nothing runs off the page, and a box that holds more than it shows says so."""
    page.wait_for_function(
        """() => [...document.querySelectorAll("main *")].every((box) => {
          const hides = box.clientWidth && box.scrollWidth > box.clientWidth + 1;
          const scrolls = getComputedStyle(box).overflowX !== "visible";
          const hint = box.previousElementSibling;
          if (!hides || !scrolls || box.matches(".stacked div, select, input")) return true;
          return hint?.matches(".scroll-hint") && !hint.hidden && box.tabIndex === 0;
        })""",
        timeout=5000,
    )
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def as_shown(text):
    return text.replace("\x1b", "\\x1b")


def with_columns(run, table, **columns):
    changed = getattr(run.rows, table)
    for name, values in columns.items():
        index = changed.schema.get_field_index(name)
        changed = changed.set_column(index, name, pa.array(values, changed.schema[index].type))
    return replace(run, rows=replace(run.rows, **{table: changed}))


def with_info(run, **fields):
    return replace(run, info=replace(run.info, **fields))


def with_detections(run, *rows):
    rows = (dict(zip(DETECTIONS.names, row, strict=True)) for row in rows)
    return replace(run, detections=table_of(DETECTIONS, rows))


def with_detector(run, **source):
    return replace(run, summary=RunSummary(detector_source=DetectorSource(**source)))


def with_user_signals(run, scores_by_name):
    rows = []
    for name, scores in scores_by_name.items():
        rows += [{"example_id": i, "signal": name, "value": v} for i, v in enumerate(scores)]
    return replace(run, scores=table_of(SCORES, rows))


def with_rows(run, **tables):
    return replace(run, rows=replace(run.rows, **tables))


def generation(tokens, prompt="Once", nats=None):
    """One text of a three-block model. With `nats`, layer k has (4 - k) times a token's value."""
    run = synthetic_run(1, 3, kind="generate", max_tokens=len(tokens))
    run = with_columns(run, "predictions", prompt=[prompt], emitted=["".join(tokens)])
    run = with_columns(run, "tokens", token=tokens)
    if nats:
        by_layer = [value * (4 - layer) for value in nats for layer in range(4)]
        run = with_columns(run, "tokens", cross_entropy=nats)
        run = with_columns(run, "layers", cross_entropy=by_layer)
    return run


def compared(run):
    analysis = analyse(run)
    return Compared(run.info, analysis.summary, analysis.metrics, grades=run.rows.predictions)
