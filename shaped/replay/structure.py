"""Noticing that a model has been rewired: that an attribute holds another tensor or module."""

import inspect
import operator
from collections.abc import Callable
from types import CodeType
from typing import Any

from shaped.nn import tree
from shaped.optim import Optimizer
from shaped.tensor.value import Value

_PARTS = (tree.Branch, Value)


class _Attributes:
    """An object's attributes, as items."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __getitem__(self, name: str) -> object:
        return getattr(self._owner, name)


class Structure:
    """Which object each place held. It is checked at every replay, so it is a few flat lists."""

    def __init__(self) -> None:
        self._holders: list[Any] = []
        self._keys: list[object] = []
        self._values: list[object] = []
        self._containers: list[Any] = []
        self._lengths: list[int] = []
        self._seen: dict[int, object] = {}

    def is_unchanged(self) -> bool:
        """Whether every place still holds the very same object."""
        try:
            found = map(operator.getitem, self._holders, self._keys)
            same = all(map(operator.is_, found, self._values))
        except (LookupError, AttributeError, ValueError):
            return False
        return same and list(map(len, self._containers)) == self._lengths

    def watch(self, root: object) -> None:
        """Remember what a module, or a container of modules, holds now, at any depth."""
        if id(root) in self._seen or not _holds_parts(root):
            return
        self._seen[id(root)] = root
        if isinstance(root, tree.Branch):
            attributes = getattr(root, "__dict__", {})
            self._watch_items(attributes, attributes)
            slots = {
                name: getattr(root, name) for name in tree._slots(type(root)) if hasattr(root, name)
            }
            self._watch_items(_Attributes(root), slots)
        elif isinstance(root, list | tuple | dict):
            self._containers.append(root)
            self._lengths.append(len(root))
            self._watch_items(root, root if isinstance(root, dict) else dict(enumerate(root)))

    def watch_names(self, function: Callable[..., object]) -> None:
        """Remember the modules and optimizers that a function names from outside itself."""
        self.watch(getattr(function, "__self__", None))
        inner = inspect.unwrap(getattr(function, "__func__", function))
        if not inspect.isfunction(inner):
            return
        scope = inner.__globals__
        places: list[tuple[Any, str]] = [(scope, name) for name in _names(inner.__code__)]
        places += [(_Attributes(cell), "cell_contents") for cell in inner.__closure__ or ()]
        for holder, key in places:
            try:
                value = holder[key]
            except (KeyError, ValueError):  # An attribute's name, or a variable not yet assigned.
                continue
            if isinstance(value, tree.Branch | Optimizer) or _holds_modules(value):
                self._remember(holder, key, value)

    def _watch_items(self, holder: object, items: dict[Any, object]) -> None:
        for key, value in items.items():
            if value is None or isinstance(value, Optimizer) or _holds_parts(value):
                self._remember(holder, key, value)

    def _remember(self, holder: object, key: object, value: object) -> None:
        self._holders.append(holder)
        self._keys.append(key)
        self._values.append(value)
        self.watch(value)


def _holds(value: object, kinds: Any, depth: int = 8) -> bool:
    if isinstance(value, kinds):
        return True
    members = value.values() if isinstance(value, dict) else value
    nested = isinstance(value, list | tuple | dict) and depth > 0
    return nested and any(_holds(member, kinds, depth - 1) for member in members)  # type: ignore[attr-defined]


def _holds_parts(value: object) -> bool:
    return _holds(value, _PARTS)


def _holds_modules(value: object) -> bool:
    return _holds(value, tree.Branch)


def _names(code: CodeType) -> set[str]:
    nested = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*nested)
