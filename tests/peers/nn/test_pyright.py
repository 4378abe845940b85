"""pyright says of modules what mypy does."""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]


def test_pyright_agrees():
    command = [sys.executable, "-m", "pyright", "--pythonpath", sys.executable, "tests/nn/static"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert "0 errors, 0 warnings" in run.stdout, run.stdout + run.stderr
