"""The manual against the code: its links, options, queries and Python."""

import re
from pathlib import Path

import duckdb
import pytest
from typer.main import get_command

import reslens
from docs.options_page import options_page
from reslens.cli.main import app
from reslens.storage.query import run_query
from reslens.storage.schema import view_columns
from reslens.storage.tables import VIEWS
from tests.stored import a_run, store

ROOT = Path(__file__).parent.parent
MANUAL = sorted(ROOT.glob("docs/*/*.md"))
PAGES = {path: path.read_text() for path in [ROOT / "README.md", *MANUAL]}
COMMANDS = get_command(app).commands


def page(name):
    return PAGES[ROOT / "docs" / "reference" / name]


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def anchors(text):
    headings = re.findall(r"^#+ (.+)", text, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    path = tmp_path_factory.mktemp("docs") / "results" / "results.duckdb"
    store(path, a_run(80, skipped=2, states=(2,), samples=2))
    store(path, a_run(80, "b" * 12, seed=1))
    return store(path, a_run(2, "c" * 12, kind="generate", max_tokens=5), range(2))


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(path):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", PAGES[path]):
        target = (path.parent / file).resolve() if file else path
        assert target.exists(), file
        assert not anchor or anchor in anchors(target.read_text()), anchor


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\((docs/[\w/-]+\.md)", PAGES[ROOT / "README.md"]))
    assert listed == {str(path.relative_to(ROOT)) for path in MANUAL}


def test_the_page_of_options_is_what_their_declarations_give():
    assert page("options.md") == options_page(), "run `make docs`"


def test_every_documented_command_line_has_real_options():
    text = "\n".join(PAGES.values()).replace("\\\n", " ")
    lines = re.findall(rf"reslens ({'|'.join(COMMANDS)})\b([^`\n]*)", text)
    assert {name for name, _ in lines} == set(COMMANDS)
    for name, rest in lines:
        known = {option for parameter in COMMANDS[name].params for option in parameter.opts}
        assert set(re.findall(r" (--[a-z-]+)", rest)) <= known, rest


def test_every_public_name_and_listed_column_is_real():
    assert all(name in page("python.md") for name in reslens.__all__)
    rows = re.findall(r"^\| `(\w+)` \|.*\|(.*)\|$", page("sql.md"), re.MULTILINE)
    assert [view for view, _ in rows] == list(VIEWS)
    for view, columns in rows:
        assert set(re.findall(r"`(\w+)`", columns)) <= set(view_columns(view))


@pytest.mark.parametrize("query", [q for text in PAGES.values() for q in blocks(text, "sql")])
def test_every_query_gives_rows(database, query):
    with run_query(database, query) as (_, rows):
        found = list(rows)
    assert found and all(cell is not None for cell in found[0][-1:])


def test_the_pandas_example_reads_the_predictions(database, monkeypatch):
    monkeypatch.chdir(database.path.parent.parent)
    exec(*blocks(page("sql.md"), "python"), names := {})
    assert len(names["predictions"]) == 162
    duckdb.connect(str(database.path)).close()  # which fails if the example left it open


def test_the_lens_example_runs(hub_model):
    hub_model("openai-community/gpt2")
    exec(blocks(page("python.md"), "python")[0], names := {})
    assert (len(names["layers"]), len(names["text"].tokens)) == (13, 8)
    paris, rome = names["scores"]["sequence_cross_entropy"].to_pylist()
    assert paris < rome
