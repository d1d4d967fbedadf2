"""A generation as a notebook shows it."""

from reslens.storage.records import StoredRun
from reslens.tasks.report.pages.document import bundle, fill
from reslens.tasks.report.pages.generation_page import SCRIPTS, reader

_MAX_BYTES = 1_000_000  # the notebook's file keeps every output


def generation_fragment(run: StoredRun) -> str:
    """HTML for `_repr_html_`: the shaded text and, where scripts run, each token's layers.

    It has no ids and no global names, and its styles reach nothing outside it.
    """
    return fill("fragment.html", reader=reader(run, _MAX_BYTES), script=bundle(*SCRIPTS))
