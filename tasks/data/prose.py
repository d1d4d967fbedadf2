"""Any data set as running text, to fit a lens on."""

from collections.abc import Iterator

from reslens.tasks.data.built_in import built_in_table
from reslens.tasks.data.formats import open_table
from reslens.tasks.data.source import BUILT_IN, DataSource
from reslens.tasks.data.table import listing, refusal


def running_text(source: DataSource) -> Iterator[str]:
    """A plain file whole, or each row of the text column on a line. Rows are read as needed."""
    dataset = source.dataset
    if isinstance(dataset, str) and dataset in BUILT_IN:
        table = built_in_table(dataset)
        wanted = source.text_column or "prompt"
    else:
        table = open_table(source, prose=not source.text_column)
        wanted = source.text_column or "text"
    names = [name.strip().casefold() for name in table.columns]
    if len(names) == 1 and not source.text_column:
        column = 0
    elif wanted.strip().casefold() in names:
        column = names.index(wanted.strip().casefold())
    else:
        cause = f"has no column {wanted!r}; --text-column may be {listing(table.columns)}"
        raise refusal(table.name, cause)
    for place, row in table.rows:
        text = row[column]
        if not isinstance(text, str | None):
            raise refusal(table.name, f"{table.columns[column]!r} is not text", place, table.unit)
        if text:
            yield text if text.endswith("\n") else text + "\n"
