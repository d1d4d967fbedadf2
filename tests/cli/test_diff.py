"""`reslens diff`, against numbers that are computed plainly from the views."""

import json
import shutil
from dataclasses import asdict, replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pytest
from markdown_it import MarkdownIt
from sklearn.metrics import roc_auc_score

import reslens
from reslens.storage import writes
from reslens.storage.database import Database
from reslens.storage.export_merge_delete import delete_run
from reslens.storage.records import DETECTIONS, SKIPPED, table_of
from reslens.tasks.grading.stage import with_columns
from tests.stored import format_1, part, select
from tests.synthetic import synthetic_run

N = 60
HOSTILE = "<script>x</script> | **b** [l](http://a.b) @team \x1b[2J\n# h"


def made(seed=0, n_layers=4, **options):
    run = synthetic_run(N, n_layers, seed=seed, max_tokens=3, **options)
    return edited(run, answers=[["same"]] * N, extra=[f'{{"id": "q{i}"}}' for i in range(N)])


def edited(run, table="predictions", **columns):
    changed = with_columns(getattr(run.rows, table), **columns)
    return replace(run, rows=replace(run.rows, **{table: changed}))


def with_info(run, **changes):
    return replace(run, info=replace(run.info, **changes))


def reversed_data(run):
    """As if its file's rows had been sorted the other way."""
    for table in ("predictions", "tokens", "layers"):
        run = edited(
            run, table, example_id=pc.subtract(N - 1, getattr(run.rows, table)["example_id"])
        )
    return with_info(run, data_hash="2" * 16)


def flagging(run, example_ids):
    rows = [
        {
            "example_id": i,
            "error_probability": 0.9 if i in example_ids else 0.1,
            "flagged": i in example_ids,
        }
        for i in range(N)
    ]
    return replace(run, detections=table_of(DETECTIONS, rows))


def only_layers(run, layers):
    kept = run.rows.layers.filter(pc.field("layer").isin(layers))
    return replace(run, rows=replace(run.rows, layers=kept))


def partly(run):
    """Example 0 is skipped, 1 expects another answer, and 2 has another prompt."""
    skipped = table_of(SKIPPED, [{"example_id": 0, "prompt": PROMPTS[0], "reason": "too long"}])
    run = replace(run, rows=replace(part(run, range(1, N)).rows, skipped=skipped))
    answers = [["other"]] + [["same"]] * (N - 2)
    run = edited(run, prompt=[PROMPTS[1], "New", *PROMPTS[3:]], answers=answers)
    return with_info(run, data_hash="3" * 16)


FIRST, SECOND = made(), made(1)
PROMPTS = FIRST.rows.predictions["prompt"].to_pylist()
UNLABELLED = made(unlabelled=N)
RUNS = {
    "first": FIRST,
    "second": SECOND,
    "copy": FIRST,
    "better": made(2, accuracy=0.95),
    "regraded": with_info(edited(FIRST, correct=[True] * N), grading="labels"),
    "reversed": reversed_data(SECOND),
    "reworded": reversed_data(edited(SECOND, prompt=[f"Say: {p}" for p in PROMPTS])),
    "repeats": edited(FIRST, prompt=["Go on"] * N),
    "repeats reversed": reversed_data(edited(SECOND, prompt=["Go on"] * N)),
    "partly": partly(FIRST),
    "some layers": only_layers(SECOND, [2, 4]),
    "final layer": only_layers(SECOND, [4]),
    "no layers": only_layers(SECOND, [99]),
    "deeper": with_info(made(1, n_layers=6), model_revision="1" * 40),
    "other tokens": with_info(
        edited(SECOND, "layers", top_token_id=pc.add(SECOND.rows.layers["top_token_id"], 1)),
        model_revision="1" * 40,
    ),
    "bot 1": flagging(UNLABELLED, {0, 1}),
    "bot 2": flagging(made(1, unlabelled=N), set(range(1, 20))),
    "hostile": with_info(
        edited(SECOND, emitted=[HOSTILE] * N, prompt=[HOSTILE] * N), model=HOSTILE
    ),
}


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    """Each of RUNS under its name. A diff needs no analysis."""
    database = Database(tmp_path_factory.mktemp("diff") / "results.duckdb")
    database.prepare()
    with database.writing() as connection:
        for index, (name, run) in enumerate(RUNS.items()):
            run_id = f"{index:012x}"
            writes.begin_run(connection, replace(run.info, run_id=run_id))
            writes.append_shards(connection, run_id, [part(run, range(N))])
            writes.replace_table(connection, run_id, "detections", run.detections)
            named = "UPDATE stored_runs SET status = 'complete', name = ? WHERE run_id = ?"
            connection.execute(named, [name, run_id])
    return database.path


@pytest.fixture(scope="module")
def diff(db):
    return reslens.diff("first", "second", db=db)


def both(db, view, columns):
    """For the runs "first" and "second", the last of the columns by the others."""
    found = {"first": {}, "second": {}}
    named = "(SELECT run_id, name FROM runs WHERE name IN ('first', 'second'))"
    rows = select(db, f"SELECT name, {columns} FROM {view} JOIN {named} USING (run_id)")
    for name, *key, value in rows:
        found[name][tuple(key)] = value
    return found.values()


def page_text(path):
    texts, parser = [], HTMLParser()
    parser.handle_data = texts.append
    parser.feed(Path(path).read_text().partition("</header>")[2])
    return " ".join("".join(texts).split())


def test_counts_and_measures_are_those_of_the_predictions(db, diff):
    said, correct, nats = (
        [
            np.array([rows[i,] for i in range(N)])
            for rows in both(db, "predictions", f"example_id, {c}")
        ]
        for c in ("emitted", "correct", "cross_entropy")
    )
    assert (diff.matched, diff.changed) == (N, (said[0] != said[1]).sum())
    assert diff.fixed == (correct[1] & ~correct[0]).sum()
    assert diff.broken == (correct[0] & ~correct[1]).sum()
    assert diff.accuracy.difference == pytest.approx(correct[1].mean() - correct[0].mean())
    aucs = [roc_auc_score(~right, score) for right, score in zip(correct, nats, strict=True)]
    assert [diff.auc.first, diff.auc.second] == pytest.approx(aucs)
    unchanged = said[0] == said[1]
    assert 0 < diff.cross_entropy.examples == unchanged.sum() < N
    assert diff.cross_entropy.second == pytest.approx(nats[1][unchanged].mean())
    assert diff.newly_flagged is diff.flagged_share is None


def test_layers_agree_and_part_as_in_the_view(db, diff):
    a, b = both(db, "layers", "example_id, position, layer, top_token")
    shares = [np.mean([a[i, 0, layer] == b[i, 0, layer] for i in range(N)]) for layer in range(5)]
    assert [one.same_top_token for one in diff.layers] == pytest.approx(shares)
    tokens, others = both(db, "tokens", "example_id, position, token")
    for example in diff.examples:
        i, shared = example.first_id, tokens.keys() & others.keys()
        forks = [p for j, p in sorted(shared) if j == i and tokens[j, p] != others[j, p]]
        expected = (None, None, None)
        if forks:
            differs = [a[i, forks[0], layer] != b[i, forks[0], layer] for layer in range(5)]
            for_good = [all(differs[layer:]) for layer in range(5)]
            expected = (forks[0], differs.index(True), for_good.index(True))
        assert (example.position, example.first_layer, example.apart_from) == expected
    assert any(example.position for example in diff.examples)
    assert any(example.first_layer != example.apart_from for example in diff.examples)


@pytest.mark.parametrize(
    ("first", "second", "opening"),
    [
        ("first", "better", "The second run is better: "),
        ("better", "first", "The second run is worse: "),
        ("first", "copy", f"No answer changed, of the {N} that both runs have."),
        ("first", "second", "The second run is not clearly better or worse: "),
        ("first", "regraded", "No answer changed, but their grades did: "),
        ("bot 2", "bot 1", "By the detector, the second run is better: "),
    ],
)
def test_the_page_opens_with_what_changed(db, first, second, opening):
    diff = reslens.diff(first, second, db=db)
    assert page_text(diff.report).startswith(opening)
    if opening.startswith("The second"):
        grades = f"{diff.fixed} fixed and {diff.broken} broken"
        assert f"{opening}{diff.changed} of {N} answers changed, with {grades}." in diff.finding
        has_others = any(example.kind == "changed" for example in diff.examples)
        assert ("The others kept their grade." in diff.finding) == has_others


def test_deleting_a_run_removes_the_page_of_its_diff(db, tmp_path):
    copy = shutil.copy(db, tmp_path)
    page = reslens.diff("bot 1", "bot 2", db=copy).report
    (run_id,) = select(copy, "SELECT run_id FROM runs WHERE name = 'bot 2'")[0]
    assert page.exists()
    delete_run(Database(copy), run_id)
    assert not page.parent.exists()


def test_flags_need_no_labels(db):
    diff = reslens.diff("bot 1", "bot 2", db=db)
    assert (diff.newly_flagged, diff.no_longer_flagged, diff.fixed) == (18, 1, None)
    assert [e.first_id for e in diff.examples if e.kind == "newly_flagged"] == list(range(2, 20))
    assert "is worse" in diff.finding


@pytest.mark.parametrize(
    ("first", "second", "on"),
    [
        ("first", "reversed", None),
        ("repeats", "repeats reversed", None),
        ("first", "reworded", "ID"),
    ],
)
def test_the_order_of_the_rows_does_not_matter(db, diff, first, second, on):
    other = reslens.diff(first, second, on=on, db=db)
    assert (other.accuracy, other.auc, other.layers) == (diff.accuracy, diff.auc, diff.layers)
    assert [N - 1 - e.second_id for e in other.examples] == [e.first_id for e in diff.examples]


def test_it_says_what_it_could_not_match_and_why(db):
    diff = reslens.diff("first", "partly", db=db)
    assert (diff.matched, diff.changed) == (N - 3, 0)
    assert diff.first.unmatched == {
        "skipped in the other run": [0],
        "with the same prompt but other data in the other run": [1],
        "not in the other run": [2],
    }
    assert "5 examples could not be matched" in diff.finding and "--on prompt" in diff.notes[0]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["first", "reworded"], "share no example"),
        (["first", "repeats", "--on", "prompt"], "no value of --on prompt occurs once"),
        (["first", "second", "--on", "topic"], "no column 'topic' for --on"),
        (["first", "third"], "not in the database"),
        (["first", "second", "--format", "csv"], "neither text nor markdown"),
    ],
)
def test_what_cannot_be_compared_is_refused(cli, db, words, cause):
    done = cli("diff", *words, "--db", db)
    assert (done.code, done.out) == (2, "") and cause in done.err


@pytest.mark.parametrize(
    ("second", "layers", "note"),
    [
        ("some layers", [2, 4], "only layers 2, 4"),
        ("no layers", [], "no layers"),
        ("deeper", [], "different depths, 4 and 6"),
        ("other tokens", [], "different tokenizers"),
    ],
)
def test_only_like_is_compared_with_like(db, diff, second, layers, note):
    other = reslens.diff("first", second, db=db)
    assert other.layers == [diff.layers[layer] for layer in layers]
    assert {example.first_layer for example in other.examples} <= {None, *layers}
    assert len(other.notes) == 1 and note in other.notes[0] and note in page_text(other.report)
    assert (other.cross_entropy is None) == (second == "other tokens")
    assert other.accuracy and other.auc


def test_the_final_layer_alone_gets_no_table_of_layers(cli, db):
    text = cli("diff", "first", "final layer", "--db", db).out
    assert "accuracy" in text and "same top token" not in text and "at layer" not in text


def test_json_is_what_python_returns(cli, db, diff):
    printed = cli("diff", "first", "second", "--json", "--db", db).json()
    assert printed == json.loads(json.dumps(asdict(diff), default=str))
    assert list(printed["layers"][0]) == ["layer", "same_top_token"]


def test_users_text_stays_text(cli, db):
    text = cli("diff", "hostile", "first", "--db", db).out
    assert "<script>" in text and "\x1b" not in text
    markdown = cli("diff", "hostile", "first", "--format", "markdown", "--db", db).out
    html = MarkdownIt("commonmark").enable("table").render(markdown)
    assert (html.count("<table>"), html.count("<strong>")) == (3, 1)
    assert not any(active in html for active in ("<script", "<a ", "<h1", "@team"))
    page = next(db.parent.glob(f"diff-{list(RUNS).index('hostile'):012x}-*/report.html"))
    assert "<script>x</script>" in page_text(page)


def test_runs_of_the_first_release_are_compared_and_left_as_they_are(tmp_path):
    path = format_1(tmp_path / "old.duckdb").path
    before = path.read_bytes()
    for kind in ("score", "generate"):
        ((run_id,),) = select(path, f"SELECT min(run_id) FROM runs WHERE kind = '{kind}'")
        diff = reslens.diff(run_id, run_id, db=path)
        assert diff.matched and not diff.examples
        assert {one.same_top_token for one in diff.layers} == {1}
    assert path.read_bytes() == before
