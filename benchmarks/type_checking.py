"""How long mypy takes on the GPT-2 example: with no cache, and after an edit to the file."""

import re
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import harness
from tools import checkers

EDITS = 3

# Following these would time mypy on the 2,000 modules that they import, PyTorch's among them.
HUB = re.compile(r"^from (?:huggingface_hub|tokenizers) import (\w+)$", re.MULTILINE)


def seconds(program: Path, plugin: bool) -> float:
    start = time.perf_counter()
    report = checkers.mypy([program], program.parent, plugin=plugin)
    elapsed = time.perf_counter() - start
    assert not report, report
    return elapsed


def row(plugin: bool) -> list[str]:
    source = (checkers.ROOT / "examples" / "gpt2.py").read_text()
    source = HUB.sub(r"\1 = __import__('stand_in').\1", source)
    with tempfile.TemporaryDirectory() as folder:
        program, times = Path(folder, "gpt2.py"), []
        for edit in range(1 + EDITS):
            program.write_text(source + "\n" + "edited = True\n" * edit)
            times.append(seconds(program, plugin))
    cold, warm = times[0], statistics.median(times[1:])
    return ["with the plugin" if plugin else "alone", *map(harness.duration, (cold, warm))]


if __name__ == "__main__":
    print(harness.machine())
    harness.print_table(["mypy --strict", "No cache", "After an edit"], map(row, (False, True)))
