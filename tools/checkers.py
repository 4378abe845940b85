"""Running mypy and pyright on some programs, as a user's project would."""

import collections
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

ROOT = Path(__file__).parents[1]

Report: TypeAlias = dict[tuple[str, int], list[str]]
"""The errors and revealed types at each line of each file, which is given by its stem."""


def mypy(programs: Sequence[Path], cache: Path, *, plugin: bool) -> Report:
    """What `mypy --strict` says. Each setting of `plugin` has a folder of its own in `cache`."""
    folder = cache / ("plugin" if plugin else "plain")
    folder.mkdir(parents=True, exist_ok=True)
    settings = "strict = True", "follow_imports = silent", *["plugins = shaped.mypy"] * plugin
    (folder / "mypy.ini").write_text("\n".join(["[mypy]", *settings, f"mypy_path = {ROOT}"]))
    output = _run(["mypy", "--output=json", "--show-traceback", *map(str, programs)], folder)
    report: Report = collections.defaultdict(list)
    for found in map(json.loads, output.strip().splitlines()):
        if found["severity"] == "error" or found["message"].startswith("Revealed"):
            report[Path(found["file"]).stem, found["line"]].append(found["message"])
    return dict(report)


def pyright(programs: Sequence[Path]) -> Report:
    """The errors that pyright finds."""
    folder = programs[0].parent
    (folder / "pyrightconfig.json").write_text(json.dumps({"extraPaths": [str(ROOT)]}))
    command = ["pyright", "--outputjson", "--pythonpath", sys.executable, *map(str, programs)]
    report: Report = collections.defaultdict(list)
    for found in json.loads(_run(command, folder))["generalDiagnostics"]:
        if found["severity"] == "error":
            line = found["range"]["start"]["line"] + 1
            report[Path(found["file"]).stem, line].append(found["message"])
    return dict(report)


def _run(command: Sequence[str], folder: Path) -> str:
    done = subprocess.run(
        [sys.executable, "-m", *command],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode not in (0, 1) or done.stderr:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout[-4000:]}{done.stderr}")
    return done.stdout
