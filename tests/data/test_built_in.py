import csv
import hashlib

import pytest

from reslens.core.errors import ReslensError
from reslens.tasks.data import built_in
from reslens.tasks.data.built_in import detokenize
from tests.data.loading import load, pairs, refused

CORPUS = b"just in case\njust in time\nrule of thumb\n"


def test_the_bundled_idioms_are_distinct_and_complete():
    rows = pairs("idioms")
    assert len({f"{prompt} {answer}".lower() for prompt, (answer,) in rows}) == len(rows) >= 320
    assert rows[0] == ("Actions speak louder than", ["words"])
    assert all(prompt for prompt, _ in rows)


def test_a_built_in_name_ignores_the_options_of_files():
    examples = load("idioms", prompt_column="q", text_column="t", split="s", encoding="e", limit=5)
    assert examples.table == load("idioms").table.slice(0, 5)
    assert not examples.single_token


def test_without_answers_an_idiom_still_lacks_its_last_word():
    assert pairs("idioms", limit=1, needs_answers=False) == [("Actions speak louder than", [])]


def test_epie_matches_the_reference(epie, shared):
    examples = load("epie")
    rows = examples.table.to_pylist()
    assert (len(rows), examples.single_token) == (359, True)
    with (shared / "reference/gpt2-epie.csv").open(encoding="utf-8") as file:
        for expected in csv.DictReader(file):
            row = rows[int(expected["example_id"])]
            assert (row["prompt"], row["answers"]) == (expected["prompt"], [expected["expected"]])
    assert len({row["group_id"] for row in rows}) == len({row["prompt"] for row in rows})


@pytest.mark.parametrize(
    ("name", "kind", "count", "first"),
    [
        ("epie-sentences", "Static", 21_891, ("work", "keep up the good work")),
        ("epie-formal", "Formal", 3_136, ("on", "keep [pron] eye on")),
    ],
)
def test_an_epie_sentence_stops_before_its_idioms_last_word(epie, name, kind, count, first):
    examples = load(name)
    rows = examples.table.to_pylist()
    assert (len(rows), examples.single_token) == (count, False)
    assert (*rows[0]["answers"], rows[0]["group_id"]) == first
    sentences = (epie / f"{kind}_Idioms_Corpus/{kind}_Idioms_Words.txt").read_text("utf-8")
    for row, sentence in zip(rows, sentences.splitlines(), strict=True):
        start = (row["prompt"] + row["answers"][0]).replace(" ", "")
        assert sentence.replace(" ", "").startswith(start)
        assert " , " not in row["prompt"]
        assert " 's " not in row["prompt"]


@pytest.mark.parametrize(
    ("tokens", "text"),
    [
        ("‘ Well , it 's Jo 's ( I think ) ! ’ she said", "‘Well, it's Jo's (I think)!’ she said"),
        ('the " Earth Summit " — the voters \' wish', 'the "Earth Summit" — the voters\' wish'),
        ("DO N'T tell 'em we got ta go", "DON'T tell 'em we gotta go"),
    ],
)
def test_spaces_around_punctuation_and_clitics_are_undone(tokens, text):
    assert detokenize(tokens.split()) == text


@pytest.fixture
def replies(serve, monkeypatch, tmp_path):
    """What a stand-in for GitHub will answer, in turn."""
    queue = []
    monkeypatch.delenv("RESLENS_EPIE_DIR", raising=False)
    monkeypatch.setenv("RESLENS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(built_in, "ADDRESS", serve(lambda path: queue.pop(0)))
    monkeypatch.setitem(built_in.SHA256, "Static_idioms.txt", hashlib.sha256(CORPUS).hexdigest())
    return queue


def cached(tmp_path):
    return [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_epie_is_downloaded_once(replies, tmp_path):
    replies.append((200, {}, CORPUS))
    expected = [("just in", ["case"]), ("just in", ["time"]), ("rule of", ["thumb"])]
    assert pairs("epie") == pairs("epie") == expected
    assert [path.read_bytes() for path in cached(tmp_path)] == [CORPUS]


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((200, {"Content-Length": len(CORPUS)}, CORPUS[:20]), "IncompleteRead"),
        ((200, {}, CORPUS.upper()), "SHA256"),
        ((503, {}, b""), "503"),
    ],
)
def test_a_bad_download_is_not_cached_and_says_what_to_do(replies, tmp_path, reply, cause):
    replies += [reply, (200, {}, CORPUS)]
    with pytest.raises(ReslensError, match=rf"{cause}.*\n.*RESLENS_EPIE_DIR") as caught:
        load("epie")
    assert caught.value.exit_code == 1
    assert cached(tmp_path) == []
    assert len(pairs("epie")) == 3


def test_a_damaged_cache_is_downloaded_again(replies, tmp_path):
    replies += [(200, {}, CORPUS)] * 2
    load("epie")
    cached(tmp_path)[0].write_bytes(CORPUS[:20])
    assert len(pairs("epie")) == 3
    assert cached(tmp_path)[0].read_bytes() == CORPUS


def test_a_cache_that_cannot_be_written_names_its_variable(replies, save):
    save("cache", "a file in the folder's place")
    with pytest.raises(ReslensError, match=r"RESLENS_CACHE.*Not a directory"):
        load("epie")


def test_a_local_copy_is_checked_and_replaces_the_download(replies, save, tmp_path, monkeypatch):
    monkeypatch.setenv("RESLENS_EPIE_DIR", str(tmp_path))
    assert "No such file or directory; set RESLENS_EPIE_DIR" in refused("epie")
    save("Static_idioms.txt", "something else\n")
    assert "SHA-256" in refused("epie")
    save("Static_idioms.txt", CORPUS.replace(b"\n", b"\r\n"))
    assert len(pairs("epie")) == 3
