"""How long mypy takes on the GPT-2 example: with no cache, and after an edit to the file."""

import re
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import harness
from tools import checkers

EDITS = 3

# Following these would time mypy on the 2,000 modules that they import, PyTorch's among them.
HUB = re.compile(r"^from (?:huggingface_hub|tokenizers) import (\w+)$", re.MULTILINE)


def seconds(program: Path, check: Callable[[], checkers.Report]) -> tuple[float, float]:
    """The first check, and the median of those that follow an edit."""
    times = []
    for _ in range(1 + EDITS):
        program.write_text(program.read_text() + "edited = True\n")
        start = time.perf_counter()
        report = check()
        times.append(time.perf_counter() - start)
        assert not report, report
    return times[0], statistics.median(times[1:])


def row(plugin: bool) -> list[str]:
    source = (checkers.ROOT / "examples" / "gpt2.py").read_text()
    with tempfile.TemporaryDirectory() as name:
        folder, program = Path(name), Path(name, "gpt2.py")
        program.write_text(HUB.sub(r"\1 = __import__('stand_in').\1", source))
        cold, warm = seconds(program, lambda: checkers.mypy([program], folder, plugin=plugin))
        with checkers.daemon(folder, plugin=plugin) as check:
            _, running = seconds(program, lambda: check([program]))
    return ["with the plugin" if plugin else "alone", *map(harness.duration, (cold, warm, running))]


if __name__ == "__main__":
    print(harness.machine())
    columns = ["mypy --strict", "No cache", "After an edit", "After an edit, in dmypy"]
    harness.print_table(columns, map(row, (False, True)))
