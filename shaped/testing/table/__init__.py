"""The records, by family. Each module here has a list called `CASES`, and is found by itself."""

import importlib
import pkgutil

from shaped.testing.case import Case


def cases() -> list[Case]:
    """Every record of the table."""
    names = sorted(module.name for module in pkgutil.iter_modules(__path__))
    return [case for name in names for case in importlib.import_module(f"{__name__}.{name}").CASES]
