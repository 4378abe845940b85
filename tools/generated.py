"""The command line that the generators share."""

import argparse
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def write_or_check(module: str, files: dict[str, str]) -> None:
    """Write the files, which are named from the root. Under `--check`, fail if one is stale."""
    parser = argparse.ArgumentParser(prog=f"python -m {module}")
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if stale")
    stale = {
        name: text
        for name, text in files.items()
        if not (ROOT / name).exists() or (ROOT / name).read_text("utf-8") != text
    }
    if parser.parse_args().check and stale:
        sys.exit(f"stale: {', '.join(stale)}. Run `{parser.prog}`.")
    for name, text in stale.items():
        (ROOT / name).write_text(text, "utf-8", newline="\n")
        print(f"wrote {name}")
