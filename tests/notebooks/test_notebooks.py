"""Runs the notebooks and the demo as a user would. Two notebooks download a model from Hugging Face."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]
# What each notebook's text claims, as a cell that runs after its last.
CLAIMS = {
    "1-quick-start": "assert int8_accuracy >= float_accuracy - 0.01 > 0.95 and result.report.integer_share > 0.95",
    "2-keras-to-tflite": "assert int8_accuracy >= float_accuracy - 0.01 > 0.95 and port['dtype'] == np.int8",
    "3-transformer": "assert similarity.min() > 0.98 and result.report.shrink > 3",
    "4-fixing-a-bad-layer": "assert first.sqnr_db + 3 < mended.sqnr_db and default.holds > mended.holds",
}


@pytest.fixture
def checkout(tmp_path):
    """The files that a user's runs read, in a folder that they may write to."""
    for folder in ("demo", "calibration/demo", "notebooks"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    return tmp_path


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_shows_a_report_and_keeps_its_word(path, checkout, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    notebook = nbformat.read(path, as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(CLAIMS[path.stem]))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": checkout / "notebooks"}}).execute()
    shown = [
        output.get("data", {}).get("text/html", "") for cell in notebook.cells for output in cell.get("outputs", [])
    ]
    assert any("Quantization report" in html for html in shown)
    if path.stem == "1-quick-start":
        assert any("The worst samples" in html and "accuracy of the result" in html for html in shown)


def test_make_demo_prints_a_good_report(checkout):
    command = ["make", "-f", ROOT / "Makefile", "demo", f"BIN={Path(sys.executable).parent}", "INSTALLED="]
    printed = subprocess.run(command, cwd=checkout, check=True, capture_output=True, text=True).stdout
    figures = {words[0]: words[1] for line in printed.splitlines() if len(words := line.split()) > 1}
    assert float(figures["Fidelity"]) > 25
    assert float(figures["Integer"].rstrip("%")) > 95  # the thin first layer is quicker in float
    assert {path.name for path in (checkout / "build/demo").iterdir()} == {"digits.int8.onnx", "report.html"}
