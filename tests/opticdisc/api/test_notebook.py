"""The manual's notebook, in a real kernel."""

from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[3] / "docs" / "cohort.ipynb"
# Six photographs alone would start no process.
PROCESS_POOL_CELL = """
pool_results = opticdisc.analyse_many(iter(sorted(folder.iterdir())), jobs=2)
assert [row.cdr for row in pool_results] == list(table.cdr)
assert len(axes.lines) == (table.status == "measured").sum() > 0
"""


def test_the_notebook_makes_a_table_and_a_plot_from_a_directory(tmp_path, monkeypatch):
    for name in ("TMPDIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(PROCESS_POOL_CELL))

    NotebookClient(notebook, timeout=300, startup_timeout=300).execute()

    _, table, result, plot, _ = (x.outputs for x in notebook.cells if x.cell_type == "code")
    assert "6/6" in "".join(output.get("text", "") for output in table)
    assert "right_10.jpg" in table[-1].data["text/html"]
    assert "<img" in result[-1].data["text/html"]
    assert result[-1].data["text/plain"].startswith("Result(file=")
    assert "image/png" in plot[-1].data
