"""pyright says of modules what mypy does."""

import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]


def test_pyright_agrees(tmp_path):
    programs = shutil.copytree(ROOT / "tests/nn/static", tmp_path / "static")
    # mypy infers an empty list's type from the first append, and pyright has to be told.
    gru = programs / "gru.py"
    gru.write_text(gru.read_text().replace("outs = []", "outs: list[Tensor[tuple[Batch, H]]] = []"))
    command = [sys.executable, "-m", "pyright", "--pythonpath", sys.executable, programs]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert "0 errors, 0 warnings" in run.stdout, run.stdout + run.stderr
