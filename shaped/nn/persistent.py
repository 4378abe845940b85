"""The part of `Module` that concerns files."""

from shaped.nn import tree


class Persistent(tree.Branch):
    """A tree of variables, which files address by path."""

    __slots__ = ()
