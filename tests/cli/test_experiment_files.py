"""`--config`, the experiment.toml of each run, `--name`, and a result in Python."""

import base64
import shutil
import tomllib
from dataclasses import replace
from pathlib import Path

import duckdb
import pytest

import reslens
from reslens.workflows.job.experiment_file import read_experiment
from tests.here import job_here, run_here
from tests.stored import select
from tests.tiny import save_tiny

EXAMPLES = Path(__file__).parents[2] / "examples"
OPTIONS = {
    "template": 'Say "\\n":\n{prompt}',
    "bos": False,
    "limit": 3,
    "answer_column": "gold",
    "probe_layers": [1],
    "shots": 1,
    "shots_from": "data/quiz.csv",
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A project's folder, with two models, a data set and one run."""
    folder = tmp_path_factory.mktemp("made")
    (folder / "data").mkdir()
    (folder / "data/quiz.csv").write_text("prompt,gold\na b,c\nb c,d\nc d,e\nd e,f\n")
    shutil.copytree(save_tiny(folder / "tiny"), folder / "twin")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return run_here(folder / "tiny", "data/quiz.csv", "results/results.duckdb", **OPTIONS)


@pytest.fixture
def experiment(made, cli):
    """That run's file, in a copy of the project that is not the working folder."""
    shutil.copytree(made.db.parents[1], "project")
    return Path("project/results", made.run_id, "experiment.toml")


def test_a_runs_file_gives_the_same_id_from_anywhere(cli, made, experiment):
    assert str(made.db.parents[1]) not in experiment.read_text()
    assert cli("run", "--config", experiment, "--dry-run", "--json").json()["run_id"] == made.run_id
    assert reslens.run(config=experiment, dry_run=True).run_id == made.run_id


def test_what_is_given_beside_the_file_wins_even_at_its_default(cli, experiment):
    experiment.write_text(experiment.read_text() + "samples = 2\nrevision = 'of its own model'\n")
    words = ["--limit", 2, "--samples", 0, "--model", "project/twin", "--dry-run", "--json"]
    plan = cli("run", "--config", experiment, *words).json()
    options = OPTIONS | {"limit": 2, "shots_from": "project/data/quiz.csv"}
    job = job_here("project/twin", "project/data/quiz.csv", **options)
    assert (plan["model"], plan["run_id"]) == ("project/twin", job.info.run_id)
    result = reslens.run("project/twin", config=experiment, limit=2, samples=0, dry_run=True)
    assert result.run_id == plan["run_id"]


def test_a_finished_run_is_named_without_its_model_being_loaded(cli, made, experiment):
    db = ["--db", "project/results/results.duckdb"]
    done = cli("run", "--config", experiment, "--name", "base", "--json", *db).json()
    assert (done["run_id"], done["name"], done["reused"]) == (made.run_id, "base", True)
    graded = cli("grade", "base", "--match", "text", "--name", "text", "--json", *db).json()
    assert cli("diff", "base", "latest", "--json", *db).json()["second"]["name"] == "text"
    _, _, first, second = cli("runs", *db).out.splitlines()
    assert first.split()[:2] == [made.run_id, "base"] and "match exact" in first
    assert second.split()[:2] == [graded["run_id"], "text"] and "match text" in second
    assert "dtype" not in first + second


def test_a_sweeps_runs_are_named_by_what_varies(cli, made, experiment):
    text = experiment.read_text().replace('"../../tiny"', '["../../twin", "../../tiny"]')
    experiment.write_text(f'{text}name = "two"\ndb = "../results.duckdb"\n')
    results = reslens.run(config=experiment, progress=False)
    assert [result.name for result in results] == ["two/twin", "two/tiny"]
    assert select(results[0].db, "SELECT run_id, name FROM runs") == [(made.run_id, "two/tiny")]


@pytest.mark.parametrize("is_edited", [False, True])
def test_the_file_goes_with_its_run_unless_it_was_edited(cli, made, experiment, is_edited):
    experiment.write_text(experiment.read_text() + "# mine\n" * is_edited)
    assert cli("delete", "latest", "--yes", "--db", "project/results/results.duckdb").code == 0
    assert experiment.parent.exists() == is_edited


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("limit = 3\nlimit 4", "line 2"),
        ("max-new-tokens = 3", "'max-new-tokens'; the nearest is 'max_new_tokens'"),
        ("[run]\nlimit = 3", "no key 'run'"),
        ("limit = '3'", "key 'limit': --limit 3: it should be a valid integer"),
        ("chat = 'yes'", "key 'chat'"),
        ("model = 7", "key 'model': 7 is no name"),
        ("dataset = []", "key 'dataset'"),
        ("dtype = ['float32', 'bfloat16']", "key 'dtype': it takes one value"),
        ("db = 'site-packages/x.pth'", "must end in .duckdb"),
        ("grader = 'planted.py:f'", "cannot run code"),
        ("signal = ['planted.py:f']", "cannot run code"),
        ("trust_remote_code = true", "give --trust-remote-code on the command line"),
        ("server = 'http://127.0.0.1:9/v1'\nserver_model = 'm'", "cannot send your key"),
        ("judge_server = 'http://127.0.0.1:9/v1'", "cannot send your key"),
        ("address = '127.0.0.1:9'", "cannot join a cluster"),
    ],
)
def test_a_bad_or_dangerous_file_is_refused_in_a_line(cli, text, cause):
    Path("planted.py").write_text("open('ran', 'w').close()\ndef f(*_): return 1")
    Path("e.toml").write_text(text)
    done = cli("run", "--config", "e.toml")
    assert (done.code, done.out) == (2, "") and not Path("ran").exists()
    assert done.err.startswith("error: e.toml") and cause in done.err and done.err.count("\n") == 1


def test_paths_are_the_files_and_other_names_stay(cli):
    for name in ("here.csv", "sub/both.csv", "both.csv", "sub/epie"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    names = '["both.csv", "here.csv", "../epie", "epie", "./epie", "owner/set"]'
    text = f"\ufeffdataset = {names}\r\ngrader = 'theirs.py:f'\r\n"
    Path("sub/e.toml").write_bytes(text.encode())
    datasets = [
        "sub/both.csv",
        "sub/here.csv",
        f"{Path.cwd()}/epie",
        "epie",
        "sub/epie",
        "owner/set",
    ]
    assert read_experiment("sub/e.toml", given=["grader"]) == {"dataset": datasets}


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.toml")), ids=lambda path: path.name)
def test_the_examples_are_valid(path):
    values = read_experiment(path, given=[])
    assert values.keys() == tomllib.loads(path.read_text()).keys()
    assert "openai-community/gpt2-xl" in values["model"]


def test_a_notebook_shows_the_summary_and_the_main_figure(made):
    shown = replace(made, name="<b>x")._repr_html_()
    figure = made.report.with_name("cross_entropy_by_layer.png").read_bytes()
    assert "named &lt;b&gt;x" in shown and f"{made.summary['scored']} scored" in shown
    assert base64.b64encode(figure).decode() in shown


def test_tables_are_those_of_the_views_and_leave_the_file_free(made):
    layers = made.table("layers")
    duckdb.connect(str(made.db)).close()  # which fails while it is open for reading
    stored = select(made.db, "FROM layers ORDER BY example_id, position, layer")
    assert [tuple(row.values()) for row in layers.to_pylist()] == stored
    counts = reslens.sql("SELECT count(*) AS n FROM layers", db=made.db)
    duckdb.connect(str(made.db)).close()
    assert counts.to_pylist() == [{"n": len(stored)}]


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("SELECT nothing FROM runs", "not found"),
        ("DELETE FROM stored_runs", "only reads"),
        ("SELECT (CASE WHEN i < 500000 THEN '1' ELSE 'x' END)::INT FROM range(600000) t(i)", "'x'"),
    ],
)
def test_a_bad_query_or_view_is_an_input_error(made, query, cause):
    with pytest.raises(reslens.InputError, match=cause):
        reslens.sql(query, db=made.db)
    with pytest.raises(reslens.InputError, match="there is no view"):
        made.table(query)
