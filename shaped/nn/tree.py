"""Finding what a module holds, through attributes, lists, tuples and dicts."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from shaped.nn.parameter import Variable
from shaped.tensor.observing import active as observers
from shaped.tensor.observing import observer

V = TypeVar("V", bound=Variable)


class Branch:
    """An object whose attributes are searched. `Module` is one."""

    __slots__ = ()

    def _children(self) -> Iterable[tuple[object, object]]:
        """Each attribute, under its part of a path."""
        attributes = getattr(self, "__dict__", {}).items()
        slots = _slots(type(self))
        if not slots:
            return attributes
        return [*((name, getattr(self, name, None)) for name in slots), *attributes]


def _find_slots(kind: type) -> tuple[str, ...]:
    declared = (vars(base).get("__slots__", ()) for base in reversed(kind.__mro__))
    names = (name for slots in declared for name in ((slots,) if isinstance(slots, str) else slots))
    return tuple(name for name in names if not name.startswith("__"))


_slots: Callable[[type], tuple[str, ...]] = functools.lru_cache(maxsize=1024)(_find_slots)


class Contents(NamedTuple):
    """What is under a module, by path. A tied variable is there under each of its paths."""

    modules: dict[str, Any]
    variables: dict[str, Variable]


def contents(root: Branch) -> Contents:
    """Every module and variable under `root`, in the order that they were assigned."""
    if observers:
        observer().used(root)
    found = Contents({"": root}, {})
    _search(root._children(), "", found, {id(root)})
    return found


def _search(
    children: Iterable[tuple[object, object]], prefix: str, found: Contents, above: set[int]
) -> None:
    for key, child in children:
        if isinstance(child, Variable):
            found.variables[f"{prefix}{key}"] = child
        elif isinstance(child, HOLDERS) and id(child) not in above:
            path = f"{prefix}{key}"
            above.add(id(child))  # A module may point back at its parent.
            if isinstance(child, Branch):
                found.modules[path] = child
            _search(members(child, path), f"{path}.", found, above)
            above.remove(id(child))


HOLDERS = (Branch, list, tuple, dict, set, frozenset)


def members(holder: Any, path: str) -> Iterable[tuple[object, object]]:
    """What one of the `HOLDERS`, at `path`, holds, each under its part of a path."""
    if isinstance(holder, Branch):
        return holder._children()
    if isinstance(holder, dict):
        return holder.items()
    if not isinstance(holder, set | frozenset):
        return enumerate(holder)
    if any(isinstance(member, Branch | Variable) for member in holder):
        raise TypeError(f"{path} is a set, whose members have no paths. Use a list or a dict.")
    return ()


def distinct(variables: dict[str, Variable], kind: type[V]) -> dict[str, V]:
    """The variables of one kind, each under the first of its paths."""
    first: dict[int, tuple[str, V]] = {}
    for path, variable in variables.items():
        if isinstance(variable, kind):
            first.setdefault(id(variable), (path, variable))
    return dict(first.values())
