"""Writes the reference and the snapshot, or checks that they are fresh."""

import sys

from tools import generated
from tools.reference import pages, promises

SNAPSHOT = "tests/api/snapshot.txt"


def main() -> None:
    """Run the command."""
    if lost := promises.broken((generated.ROOT / SNAPSHOT).read_text("utf-8")):
        sys.exit("\n  ".join(["Programs rely on these, which are gone or have changed:", *lost]))
    files = {f"docs/reference/{name}": text for name, text in pages.contents().items()}
    generated.write_or_check("tools.reference", files | {SNAPSHOT: promises.snapshot()})


main()
