"""Writes the generated files, or checks that they are fresh."""

import importlib
import sys
from types import ModuleType

from tools import generated


def main() -> None:
    """Run the command."""
    # The package's own __init__ imports the generated files, which may be broken or missing.
    package = sys.modules["shaped"] = ModuleType("shaped")
    package.__path__ = [str(generated.ROOT / "shaped")]
    files = importlib.import_module("tools.signatures.files")
    generated.write_or_check("tools.signatures", files.contents())


main()
