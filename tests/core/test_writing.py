"""reslens replaces and removes only what it wrote."""

import base64
import io

import pytest
from matplotlib.figure import Figure

from reslens import InputError
from reslens.core.files import claim, remove_report, replacing, write_files
from reslens.tasks.report.figures.canvas import render


def drawn(form, **options):
    figure, content = Figure((1, 1)), io.BytesIO()
    figure.savefig(content, format=form, **options)
    return content.getvalue()


def report(figures):
    shown = base64.b64encode(figures["roc.png"])
    return figures | {"report.html": "<title>x · reslens</title>".encode() + shown}


TODAYS = report(render("roc", Figure, (1, 1)))
USERS = {
    "roc.png": drawn("png"),
    "roc.pdf": drawn("pdf", metadata={"CreationDate": None}),
    "report.html": b"<title>reslens</title>",
}


def fill(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)


def held(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_an_earlier_report_is_replaced_or_removed_and_a_users_files_never_are(tmp_path):
    folder, earlier = tmp_path / "report", TODAYS
    for name in (None, "report.html"):  # also where its page is gone
        fill(folder, {key: content for key, content in earlier.items() if key != name})
        write_files(folder, TODAYS)
        assert held(folder) == TODAYS
        remove_report(folder)
        assert not folder.exists()
    for name, content in USERS.items():
        fill(folder, earlier | {name: content})
        with pytest.raises(InputError, match=f"{name} exists and is not"):
            write_files(folder, TODAYS)
        assert held(folder) == earlier | {name: content}
        remove_report(folder)
        assert held(folder) == {name: content}
    copies = {f"my {name}": content for name, content in earlier.items()} | {"ro.png": b"notes"}
    fill(folder, earlier | copies)
    remove_report(folder)
    assert held(folder) == copies


def test_nothing_is_removed_through_a_link(tmp_path):
    fill(tmp_path / "kept", TODAYS)
    (tmp_path / "linked").symlink_to("kept")
    (tmp_path / "links").mkdir()
    (tmp_path / "links/report.html").symlink_to("../kept/report.html")
    remove_report(tmp_path / "linked")
    remove_report(tmp_path / "links")
    assert held(tmp_path / "linked") == TODAYS and (tmp_path / "links/report.html").is_symlink()


def test_a_named_file_must_be_missing_empty_or_ours_and_a_link_stands_for_its_target(tmp_path):
    def write(path):
        claim(path, lambda found: int(found.read_text()) == 1, "a one")
        with replacing(path) as scratch:
            scratch.write_text("1")

    fill(tmp_path, {"empty": b"", "ours": b"01", "other": b"2", "text": b"\xff"})
    for name, target in {"to ours": "ours", "to other": "other", "loop": "loop"}.items():
        (tmp_path / name).symlink_to(target)
    for name in ("new/file", "empty", "to ours"):
        write(tmp_path / name)
        assert (tmp_path / name).read_text() == "1"
    assert (tmp_path / "to ours").is_symlink()
    for name in ("other", "text", "to other", "loop", "new", "other/file"):
        with pytest.raises(InputError, match=r"is not a (one|folder)"):
            write(tmp_path / name)
    assert (tmp_path / "other").read_text() == "2"
