import datetime

import openpyxl
import pytest

from reslens.tasks.data.formats import workbook
from tests.data.loading import pairs, refused

HEADER = ["prompt", "answer"]


def book_of(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


@pytest.fixture
def saved(tmp_path):
    def write(book):
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return write


def test_cells_read_as_they_show(saved):
    cells = [
        (7, "000", ["007"]),
        (0.5, "0%", ["50%"]),
        (1.5, "0.00", ["1.50"]),
        (1969.0, "General", ["1969"]),
        (0.1 + 0.2, "General", ["0.3"]),
        (datetime.date(2020, 1, 2), "yyyy-mm-dd", ["2020-01-02"]),
        ("#N/A", "General", []),
    ]
    book = book_of(Data=[HEADER, *(["p", value] for value, _, _ in cells)])
    for row, (_, number_format, _) in enumerate(cells, 2):
        book["Data"].cell(row, 2).number_format = number_format
    assert [answers for _, answers in pairs(saved(book))] == [shown for *_, shown in cells]


def test_notes_and_hidden_sheets_are_passed_over(saved):
    book = book_of(Notes=[["Read me"]], Old=[HEADER, ["x", "y"]], Data=[HEADER, ["a", "b"]])
    book["Old"].sheet_state = "hidden"
    assert pairs(saved(book)) == [("a", ["b"])]


def test_two_sheets_of_prompts_need_a_choice(saved):
    path = saved(book_of(One=[HEADER, ["a", "b"]], Two=[HEADER, ["c", "d"]]))
    assert "'One', 'Two'; choose one with --sheet" in refused(path)
    assert "no sheet 'Three'" in refused(path, sheet="Three")
    assert pairs(path, sheet="two") == [("c", ["d"])]


def test_a_value_beyond_the_header_is_refused_with_its_row(saved):
    path = saved(book_of(Data=[HEADER, ["a", "b"], [], ["Salt", "pepper and", "oil"]]))
    assert "row 4: a value lies right of the last named column" in refused(path)


def test_a_workbook_is_measured_before_it_is_unpacked(saved, monkeypatch):
    monkeypatch.setattr(workbook, "MAX_WORKBOOK_BYTES", 100_000)
    path = saved(book_of(Data=[HEADER, *([f"{n}{'x' * 30_000}", "y"] for n in range(10))]))
    assert path.stat().st_size < 100_000
    assert "unpacks to more than the limit" in refused(path)
