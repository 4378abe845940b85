"""Writes the generated files, or checks that they are fresh."""

import argparse
import importlib
import sys
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).parents[2]


def main() -> None:
    """Run the command."""
    parser = argparse.ArgumentParser(prog="python -m tools.signatures", description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if stale")
    check = parser.parse_args().check

    # The package's own __init__ imports the generated files, which may be broken or missing.
    package = sys.modules["shaped"] = ModuleType("shaped")
    package.__path__ = [str(ROOT / "shaped")]
    files = importlib.import_module("tools.signatures.files")

    stale = {
        name: text
        for name, text in files.contents().items()
        if not (ROOT / name).exists() or (ROOT / name).read_text("utf-8") != text
    }
    if check and stale:
        sys.exit(f"stale: {', '.join(stale)}. Run `{parser.prog}`.")
    for name, text in stale.items():
        (ROOT / name).write_text(text, "utf-8", newline="\n")
        print(f"wrote {name}")


main()
