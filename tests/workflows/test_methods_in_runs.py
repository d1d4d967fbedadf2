"""Each method as a whole run, from a file to the views and the report."""

import json
import random
import shlex

import pytest

import reslens
from reslens.cli.summary import show_results
from tests.here import job_here, run_here
from tests.methods.scripted import chat_model, chat_tokenizer
from tests.stored import select

WORDS = ["the", "cat", "dog", "river", "city", "zq", "fox", "mat"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    chat_model().save_pretrained(folder)
    chat_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def logs(model, tmp_path_factory):
    """A labelled log of conversations, with every signal."""
    rng, folder = random.Random(0), tmp_path_factory.mktemp("logs")

    def turn(role):
        return {"role": role, "content": [{"type": "text", "text": " ".join(rng.sample(WORDS, 3))}]}

    labels = ["yes", "NO"] * 24 + ["", ""]
    rows = [{"messages": [turn("user"), turn("assistant")], "ok": label} for label in labels]
    (folder / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = {"probe": True, "p_true": True, "samples": 2, "max_new_tokens": 3}
    db = folder / "r.duckdb"
    result = run_here(model, folder / "log.jsonl", db, label_column="ok", **options)
    return result, [row["messages"] for row in rows], options


def test_a_labelled_log_fills_every_view_and_gets_both_verdicts(logs):
    result, _, _ = logs
    counts = [select(result.db, f"SELECT count(*) FROM {v}")[0][0] for v in ("samples", "states")]
    assert counts == [100, 150] and result.report.exists()
    assert result.columns == {"messages": "messages", "label": "ok"}
    found = select(result.db, "SELECT correct FROM predictions ORDER BY example_id")
    assert [correct for (correct,) in found] == [True, False] * 24 + [None, None]
    assert result.summary["outcome"] == result.summary["probe_outcome"] == "no_evidence"
    signals = {name for (name,) in select(result.db, "SELECT signal FROM metrics WHERE auc > 0")}
    assert {"control+probe", "p_true", "cocoa", "sequence_cross_entropy"} <= signals
    assert select(result.db, "SELECT grading, settings->>'method' FROM runs") == [
        ("labels", "given")
    ]


def test_score_in_a_program_agrees_with_the_run(logs, model):
    result, conversations, options = logs
    detector = reslens.calibrate(result)
    found = reslens.Lens(model).score(conversations, detector=detector, **options)
    for signal in ("sequence_cross_entropy", "p_true", "semantic_entropy", "settling_depth"):
        query = f"SELECT value FROM scores WHERE signal = '{signal}' ORDER BY example_id"
        stored = [value for (value,) in select(result.db, query)]
        assert found[signal].to_pylist() == pytest.approx(stored, abs=1e-3)
    assert found["error_probability"].null_count == 0


def test_unlabelled_choices_with_shots_skip_the_shots_and_repeat_from_their_command(
    model, tmp_path
):
    rows = [{"q": f"the {word}", "options": WORDS[:3], "answer": "B"} for word in WORDS]
    (file := tmp_path / "mc.json").write_text(json.dumps(rows))
    options = {"prompt_column": "q", "choices_column": "options", "unlabelled": True}
    result = run_here(model, file, tmp_path / "r.duckdb", shots=2, shots_from=file, **options)
    assert result.summary["skip_reasons"] == {"it is one of the shots": 2}
    assert (result.summary["accuracy"], result.summary["scored"]) == (None, 6)
    chosen = "SELECT count(*) FROM choices JOIN predictions USING (example_id) WHERE chosen"
    assert select(result.db, f"{chosen} AND text = emitted AND correct IS NULL") == [(6,)]
    ((command,),) = select(result.db, "SELECT command FROM runs")
    assert {"--unlabelled", "--shots-from", "--choices-column"} <= set(shlex.split(command))


def test_cut_off_replies_are_never_passed_over(model, tmp_path, caplog, capsys):
    rows, db = [{"prompt": word, "answer": "Lyon"} for word in WORDS], tmp_path / "r.duckdb"
    result = run_here(model, rows, db, match="text", max_new_tokens=1)
    show_results([result], json=False, is_sweep=False)
    printed = " ".join(capsys.readouterr().out.split())
    assert "raise --max-new-tokens" in printed and "No answer is correct" in printed
    assert [(result.summary["cut_off"],)] == select(
        db, "SELECT count(*) FROM predictions WHERE finish_reason = 'length'"
    )
    assert run_here(model, rows, db, match="text", max_new_tokens=1).reused and not caplog.text


def test_a_later_setting_is_in_the_id_only_where_it_is_used(model):
    def run_id(**options):
        return job_here(model, "idioms", limit=3, **options).info.run_id

    same = [{"probe": False}, {"samples": 0}, {"match": "exact", "max_new_tokens": 5}]
    assert {run_id(**options) for options in same} == {run_id()}
    other = [{}, {"probe": True}, {"samples": 2}, {"shots": 1}, {"shots": 2}, {"system": "a"}]
    other += [{"system": "b"}, {"extract": "a"}, {"thinking": True}, {"unlabelled": True}]
    assert len({run_id(**options) for options in other}) == len(other)
    assert job_here(model, "idioms", template="{ prompt }").info.settings["rules"] == [
        "template_paths 2"
    ]
    system = job_here(model, [{"prompt": "a", "answer": "b"}], system="\\boxed{{answer}}")
    assert system.method.settings.system == "\\boxed{answer}"
