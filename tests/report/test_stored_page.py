"""The pages that real runs leave behind, held against their database and their command."""

import shlex

import pytest

from reslens.workflows.stored.reports import redraw
from tests.cli.conftest import cli  # noqa: F401
from tests.here import run_here
from tests.report.runs import column
from tests.stored import a_run, select, store
from tests.tiny import save_tiny

QUESTIONS = "question,answer\n" + "".join(f"What is {n} + {n}?,{2 * n}\n" for n in range(6))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("score", {"template": "It's {question}\nA:", "shots": 1, "bos": False, "limit": 4}),
        ("generate", {"max_new_tokens": 2, "temperature": 0.5, "seed": 3, "limit": 1}),
    ],
)
def test_a_pages_command_gives_that_runs_id(visit, cli, tmp_path, kind, options):  # noqa: F811
    """The page names the files without their folder, which is where `cli` runs."""
    save_tiny(tmp_path / "my model")
    data = tmp_path / "Ann's sums.csv"
    data.write_text(QUESTIONS)
    result = run_here(str(tmp_path / "my model"), str(data), tmp_path / "db", kind, **options)
    page = visit(tmp_path / result.run_id / "report.html")
    command = page.locator(".command").text_content()
    assert str(tmp_path) not in command
    program, *words = shlex.split(command)
    assert program == "reslens"
    assert cli(*words, "--dry-run", "--json").json()["run_id"] == result.run_id


def test_a_pages_numbers_equal_the_databases(visit, tmp_path):
    path = tmp_path / "results.duckdb"
    database = store(path, a_run(60, accuracy=0.5, max_tokens=3, samples=2))
    page = visit(redraw(database, []), "#example=7")

    def shown(selector):
        return page.locator(selector).all_text_contents()

    def to_three_places(value):
        return "–" if value is None else f"{value:z.3f}"

    expected_rows = {}
    for signal, auc, low, high, *others, cost in select(
        path,
        "SELECT signal, auc, auc_low, auc_high, auprc, prr, aurc, brier, ece, cost FROM metrics "
        "WHERE coalesce(layer, 4) = 4 AND signal != 'kl_to_final'",
    ):
        cells = [f"{auc:.3f}", f"{low:.3f} to {high:.3f}", *map(to_three_places, others)]
        expected_rows[signal] = [*cells, f"{cost:.1f}"]
    rows = page.locator("#signals tbody tr").evaluate_all(
        """rows => rows.map((row) =>
          [...row.querySelectorAll("code, .number")].map((cell) => cell.innerText))"""
    )
    assert {signal: cells for signal, *cells in rows} == expected_rows

    ((accuracy,),) = select(path, "SELECT avg(correct::INT) FROM predictions")
    ((gain,),) = select(path, "SELECT (summary->>'gain')::DOUBLE FROM runs")
    ((delay,),) = select(
        path,
        """SELECT avg(value) FILTER (NOT correct) - avg(value) FILTER (correct)
           FROM scores JOIN predictions USING (example_id) WHERE signal = 'settling_depth' """,
    )
    auc = expected_rows["cross_entropy"][0]
    merits = [f"{accuracy:.1%}", auc, f"{delay:+z.2f}", f"{gain:+z.3f}"]
    assert shown(".figures-of-merit b") == merits

    answers = select(path, "SELECT cross_entropy, correct FROM predictions ORDER BY example_id")
    assert column(page, 5) == [f"{nats:.2f}" for nats, _ in answers[:15]]
    kept = sorted(answers)[: round(60 * accuracy)]
    n_wrong = sum(not correct for _, correct in kept)
    assert shown("#kept b") == [f"{len(kept)} of 60 kept", f"{n_wrong} of them wrong"]

    layers = select(
        path,
        "SELECT cross_entropy, rank FROM layers WHERE example_id = 7 AND position = 0 "
        "ORDER BY layer",
    )
    assert shown(".rl-nats") == [f"{nats:.2f}" for nats, _ in layers]
    assert shown(".rl-rank") == [f"rank {rank:,}" for _, rank in layers]
