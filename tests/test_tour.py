"""The example notebook as it stands, in a real kernel."""

import re
from pathlib import Path

import nbformat
from nbclient import NotebookClient

TOUR = Path(__file__).parent.parent / "examples" / "tour.ipynb"


def test_the_tour_runs_in_a_kernel_without_ipywidgets(hub_model, tmp_path):
    hub_model("openai-community/gpt2")
    notebook = nbformat.read(TOUR, 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells)
    notebook.cells.insert(
        0, nbformat.v4.new_code_cell("import sys; sys.modules['ipywidgets'] = None")
    )
    NotebookClient(notebook, timeout=600).execute(cwd=tmp_path)

    _, grid, figure, run, sql, detector = (cell.outputs for cell in cells)
    assert "Paris" in grid[-1].data["text/html"]
    assert "image/png" in figure[-1].data
    assert all(part in run[-1].data["text/html"] for part in ("80 scored", "<img"))
    assert len(sql[-1].data["text/plain"].splitlines()) == 1 + 13
    easy, hard = re.findall(r", (\d+) is wrong with probability (\d+)%", _printed(detector))
    assert easy[0] == "24" and hard[0] != "30"
    assert int(easy[1]) < 50 < int(hard[1])


def _printed(outputs):
    return "".join(output.text for output in outputs if output.get("name") == "stdout")
