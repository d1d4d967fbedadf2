import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import reslens
from reslens.core.errors import InputError
from reslens.storage.database import Database
from reslens.storage.replies import ServerReply
from reslens.tasks.grading.graders import describe_grading
from reslens.tasks.grading.judge import PROMPT, judge_request, read_verdict
from reslens.tasks.grading.submission import Submission
from reslens.workflows.job.in_process import InProcess
from reslens.workflows.stored.reports import load_run
from tests.chat_api.conftest import KEY, completion, failure, jsonl
from tests.here import run_here

BEFORE, AFTER = PROMPT.split("{submission}")
PIECES = ['"', "\\", "}", "{submission}", "\n", "\u2028", "<|im_end|>", "</s>", "[/INST]", "é"]
TEXTS = st.lists(st.sampled_from([*PIECES, "<start_of_turn>", " < 5", AFTER])).map("".join)
VERDICTS = {"a town": "**Yes**", "a river": "No, it is not.", "the city": "It depends."}


def submitted(content):
    return json.loads(content.removeprefix(BEFORE).removesuffix(AFTER))


def judging(body):
    return completion(VERDICTS.get(submitted(body["messages"][0]["content"])["reply"], "Yes"))


@given(TEXTS, TEXTS, TEXTS)
def test_no_text_breaks_out_of_its_place(question, reply, answer):
    (turn,) = judge_request(Submission(0, question, reply, [answer])).turns
    assert len(turn["content"].splitlines()) == len(PROMPT.splitlines())
    assert not re.search(r"<\||</s>|\[/INST\]|<start_of_turn>", turn["content"])
    wanted = {"question": question, "accepted_answers": [answer], "reply": reply}
    assert submitted(turn["content"]) == wanted


@pytest.mark.parametrize(
    ("texts", "verdict"),
    [
        (["Yes", " yes.\n", "**Yes**, it does.", "Verdict: Yes", "Correct"], True),
        (["<think>No.</think>\n\nYes", "Answer: **YES**"], True),
        (["No", "No.\n\nIt says Rome.", "Incorrect", '"no"', "No - it differs"], False),
        (
            ["", "Maybe", "Yes or No", "Yes/No", "No doubt it does", "Not correct", "Yesterday"],
            None,
        ),
        (["Yes. No.", "<think>Yes.", "<think>\nYes\n</think>\n\n", "It says yes."], None),
    ],
)
def test_a_verdict_is_read_only_where_it_is_plain(texts, verdict):
    for text in texts:
        assert read_verdict(ServerReply(text, "end")) is verdict, text
    assert read_verdict(ServerReply("No.", "refused")) is None


def test_a_judge_grades_a_run_and_a_stored_one(faulty, stand_in, tmp_path, monkeypatch, undrawn):
    monkeypatch.setenv("RESLENS_JUDGE_API_KEY", "the judge's own")
    server, db = faulty(judging), tmp_path / "r.duckdb"
    rows = [{"prompt": "what is it?", "answer": "city", "said": said} for said in VERDICTS]
    data = jsonl(tmp_path / "q.jsonl", rows)
    judge = {"match": "judge", "judge_model": "umpire", "judge_server": server.url}

    def stored(result):
        run = load_run(Database(db), result.run_id)
        return run.info, run.rows.predictions["correct"].to_pylist()

    by_text = run_here(stand_in, data, db, response_column="said")
    regraded = reslens.grade(by_text, **judge)
    assert (len(server.bodies), set(server.keys)) == (3, {"the judge's own"})
    assert regraded.summary["agreement"]["compared"] == 2
    judged = run_here(stand_in, data, db, response_column="said", **judge)
    assert len(server.bodies) == 4  # the trial question alone is new
    for result in (regraded, judged):
        info, correct = stored(result)
        assert correct == [True, False, None]
        assert info.settings["judge_prompt"] == PROMPT
        assert f"--judge-model umpire --judge-server {server.url}" in info.command
        assert f"The judge was umpire, at {server.url}" in describe_grading(info)
        assert "1 of 3 verdicts" in result.summary["warnings"][0]

    with pytest.raises(InputError, match="needs --judge-model"):  # never the stored address
        reslens.grade(judged, extract=r"\w+")
    info, correct = stored(reslens.grade(judged, match="text"))
    assert correct == [False, False, True] and "judge_model" not in info.settings


def test_a_key_goes_only_to_the_server_that_it_was_set_for(
    faulty, stand_in, tmp_path, monkeypatch, undrawn
):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"authorization: Bearer {KEY}")
    writer, umpire = (faulty(lambda body: completion("Yes")) for _ in range(2))
    data = jsonl(tmp_path / "q.jsonl", [{"prompt": "what is it?", "answer": "city"}])
    options = {"server": writer.url, "server_model": "writer", "match": "judge"}
    db = tmp_path / "r.duckdb"
    result = run_here(stand_in, data, db, judge_model="a", judge_server=umpire.url, **options)
    reslens.grade(result, match="judge", judge_model="b", judge_server=umpire.url)
    assert umpire.keys == ["no-key"] * 3
    monkeypatch.delenv("OPENAI_CUSTOM_HEADERS")
    reslens.grade(result, match="judge", judge_model="c", judge_server=f"{writer.url}/other")
    assert writer.keys == [KEY] * 2

    umpire.respond = lambda body: failure(401)
    with pytest.raises(InputError, match="wants a key; put it in RESLENS_JUDGE_API_KEY"):
        reslens.grade(result, match="judge", judge_model="d", judge_server=umpire.url)


def test_a_wrong_key_stops_a_run_before_its_model_loads(faulty, stand_in, tmp_path, monkeypatch):
    monkeypatch.setattr(InProcess, "start", lambda *_: pytest.fail("the model was loaded"))
    server = faulty(lambda body: failure(401, KEY))
    data = jsonl(tmp_path / "q.jsonl", [{"prompt": "what is it?", "answer": "city"}])
    for options in ({"match": "judge", "judge_model": "umpire"}, {"server_model": "writer"}):
        with pytest.raises(InputError, match="refuses the key"):
            run_here(stand_in, data, tmp_path / "r.duckdb", server=server.url, **options)
    assert len(server.bodies) == 2
