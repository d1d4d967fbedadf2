"""Broken, ambiguous and oversized input is refused with file, line and cause."""

import gzip
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from reslens.core.errors import InputError
from reslens.tasks.data.formats import open_table
from tests.data.loading import load, pairs, refused

HEAD = "prompt,answer\n"
RECORD = '{"prompt": "a", "answer": "b"}'
BROKEN = {
    "comma.csv": (HEAD + '"two\nlines",b\nSalt, pepper and,oil\n', "line 4: 3 fields where"),
    "comma-padded.csv": ("prompt,answer,\nSalt, pepper and,oil\n", "line 2: 3 fields where"),
    "short.csv": (HEAD + "a,b\nBusiness as", "line 3: 1 field where the header has 2"),
    "open-quote.csv": (HEAD + 'a,b\n"c,d\ne,f\n', "line 3: a quote opens a field"),
    "inner-quote.csv": (HEAD + '"Hello" she,said\n', "line 2: a quoted field does not end"),
    "sorted.csv": ("a,1\nb,2\nc,3\n" + HEAD + "z,4\n", "line 4: the header lies below"),
    "header.csv": (HEAD, "holds no rows"),
    "tabs.txt": ("a\tb\nc\td\n", "no prompt or answer column among 'a', 'b'"),
    "empty.csv": ("", "holds no rows"),
    "empty.txt": ("\n", "holds no rows"),
    "empty.json": ("[]", "holds no rows"),
    "cut.json": (f"[\n{RECORD},\n{RECORD}", "line 3: not valid JSON: the file ends"),
    "comma.json": (f"[\n{RECORD}\n{RECORD}]", "line 2: not valid JSON: no comma"),
    "cut.jsonl": (f"{RECORD}\n{RECORD}\n{RECORD[:-1]}\n{RECORD}\n", "starts on line 3"),
    "number.jsonl": (f"{RECORD}\n\n7\n", "line 3: this record is not an object"),
    "twice.jsonl": ('{"prompt": "a", "prompt": "b"}', "line 1: an object has the key 'prompt'"),
    "chat.jsonl": (
        f'{RECORD}\n{{"prompt": [{{"role": "user"}}]}}',
        "line 2: 'prompt' holds a list",
    ),
    "emoji.jsonl": (f'{RECORD}\n{{"prompt": "\\ud83d"}}', "line 2: a text holds half"),
    "ragged.json": ('{"prompt": ["a", "b"], "answer": ["c"]}', "different lengths"),
    "deep.json": ("[" * 100_000, "limit of 64 levels"),
    "deep.jsonl": ('{"text": "a b", "x": ' + "[" * 70 + "]" * 70 + "}", "limit of 64 levels"),
    "wide.json": (json.dumps([dict.fromkeys(range(2001), "a")]), "limit of 2,000"),
    "marked.csv": ((HEAD + "café,a\n").encode("utf-16")[:-1], "line 2: not valid UTF-16"),
    "zeros.csv": (bytes(1000), "binary data"),
    "old.xls": (b"\xd0\xcf\x11\xe0" + bytes(100), "save it as xlsx"),
    "cut.xlsx": (b"PK\x03\x04" + bytes(100), "not a readable xlsx workbook"),
    "cut.parquet": (b"PAR1" + bytes(100), "not a readable Parquet file"),
    "cut.csv.gz": (gzip.compress(HEAD.encode())[:-9], "not a readable gzip file"),
    "login.csv": ("<!DOCTYPE html><html></html>", "is a web page"),
    "pointer.txt": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_with_its_name_and_cause(save, name):
    content, cause = BROKEN[name]
    message = refused(save(name, content))
    assert name in message
    assert cause in message


@pytest.mark.parametrize(
    ("encoding", "prompt"),
    [
        ("cp1251", "Столица России"),
        ("cp932", "日本の首都は"),
        ("gb18030", "中国的首都是"),
        ("cp1250", "Hlavní město České republiky je"),
        ("cp1254", "Türkiye'nin en yüksek dağı aşağıdakilerden hangisidir"),
        ("cp1252", "McÉwan"),
        ("cp1252", "It’s 5 €"),
    ],
)
def test_another_encoding_is_read_with_a_notice_that_shows_a_line(save, caplog, encoding, prompt):
    assert pairs(save("a.csv", f"{HEAD}a,b\n{prompt},c\n".encode(encoding)))[1] == (prompt, ["c"])
    assert f"{encoding[2:]}. Line 3 reads “{prompt},c”; --encoding" in caplog.text


def test_unicode_and_a_named_encoding_get_no_notice(save, caplog):
    assert pairs(save("a.csv", f"{HEAD}x +AOk- ~{{ab~}},c")) == [("x +AOk- ~{ab~}", ["c"])]
    path = save("a.csv", f"{HEAD}A café in Zürich,c\n".encode("mac_roman"))
    assert pairs(path, encoding="mac_roman") == [("A café in Zürich", ["c"])]
    assert not caplog.text
    assert "line 2: not valid UTF-8" in refused(path, encoding="utf-8")
    assert "--encoding 'klingon'" in refused(path, encoding="klingon")


@pytest.mark.parametrize(("name", "form"), [("a.csv", HEAD + "{},b"), ("a.txt", "a\n{}")])
def test_a_field_may_be_long_but_not_endless(save, name, form):
    assert pairs(save(name, form.format("x" * 1_000_000)))
    assert "line 2: a field is longer" in refused(save(name, form.format("x" * 10_000_001)))


def test_a_file_is_measured_after_unpacking(save, monkeypatch):
    monkeypatch.setattr(open_table, "MAX_FILE_BYTES", 1000)
    content = (HEAD + "a,b\n" * 1000).encode()
    assert "larger than the limit" in refused(save("a.csv", content))
    assert "larger than the limit" in refused(save("a.csv.gz", gzip.compress(content)))


@pytest.mark.parametrize(
    "name", ["promts.csv", "dta/prompts.cvs", "data/prompts", "./a/b", "epi", "json", Path("a/b")]
)
def test_a_mistyped_name_is_not_looked_up_on_the_hub(tmp_path, monkeypatch, name):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr("reslens.tasks.data.formats.hub_datasets.open_hub")
    assert refused(name).startswith(f"{name}: no such file")


def test_a_near_miss_gets_a_suggestion(save):
    assert "did you mean 'prompts.csv'" in refused(save("prompts.csv", "").with_stem("promts"))


def test_an_escape_code_in_a_name_stays_text(save):
    assert "\x1b" not in refused(save("a\x1b.csv", "\x1b[31mleft,right\n1,2\n"))


PIECES = [HEAD, RECORD, '"text"', "sep=", "text", "a b", "null", *"\n\r\t,;:\"'[]{}\\ 1\0é"]


@settings(
    derandomize=True, deadline=None, suppress_health_check=list(HealthCheck), max_examples=400
)
@given(st.lists(st.sampled_from(PIECES), max_size=10), st.sampled_from(["csv", "json", "txt"]))
def test_any_content_loads_or_is_refused(save, pieces, ending):
    path = save(f"a.{ending}", "".join(pieces))
    try:
        assert len(load(path).table) > 0
    except InputError as error:
        assert path.name in str(error)
