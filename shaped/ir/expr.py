"""Scalar expressions, as backends see them: interned, typed, immutable nodes.

Arithmetic is done in `f32`, `f64`, an integer type or `bool_`. Half types exist only in
memory: a load widens them, and a store rounds to nearest even.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, final, get_args

from shaped.dtypes import Dtype

Leaf: TypeAlias = Literal["constant", "input", "number", "counter", "length"]
"""`value` is the constant, or which of a `Map`'s inputs, numbers or counters is read.

`length` is how many points a fold reduces. Like a counter, it is an `i64`.
"""

Arithmetic: TypeAlias = Literal[
    "add", "sub", "mul", "div", "rem", "neg", "abs", "min", "max", "muladd", "copysign",
    "sqrt", "floor", "ceil", "round",
]  # fmt: skip
"""Exact or correctly rounded, so backends agree to the bit. Only `muladd` may be fused.

Integers wrap. Integer `div` truncates, `rem` has the dividend's sign, and neither is ever given
a divisor of 0 or -1. `min` and `max` give NaN if either argument is. `round` ties to even.
"""

Transcendental: TypeAlias = Literal[
    "exp", "expm1", "log", "log1p", "pow", "tanh", "erf", "erfc",
    "sin", "cos", "tan", "asin", "acos", "atan",
]  # fmt: skip
"""As in C, to within a few units in the last place."""

Logic: TypeAlias = Literal["lt", "le", "eq", "ne", "and", "or", "xor", "not", "shl", "shr", "where"]
"""Bitwise on integers. `shr` shifts zeros in, and shifts are by less than the width."""

Conversion: TypeAlias = Literal["cast", "bitcast"]
"""A `cast` from float to integer truncates and saturates, and gives 0 for NaN."""

Fold: TypeAlias = Literal["fold_sum", "fold_max", "fold_min"]
"""The argument, reduced over a `Map`'s folded axes."""

Marker: TypeAlias = Literal["checked", "call"]
"""`checked` is its argument, an index, and faults unless 0 <= index < the length of the fold.

`call` is its first argument, with `value` as its derivative in the others. Backends never see it.
"""

Operation: TypeAlias = Leaf | Arithmetic | Transcendental | Logic | Conversion | Fold | Marker

FOLDS: frozenset[str] = frozenset(get_args(Fold))
TRANSCENDENTALS: frozenset[str] = frozenset(get_args(Transcendental))


@final
class Expr:
    """One node. Equal expressions are the same object, so shared work is found by identity."""

    __slots__ = ("__weakref__", "args", "dtype", "op", "value")

    op: Operation
    dtype: Dtype
    args: tuple["Expr", ...]
    value: Any

    def __new__(
        cls, op: Operation, dtype: Dtype, args: tuple["Expr", ...] = (), value: Any = None
    ) -> "Expr":
        # By its text, since -0.0 == 0.0 and NaN != NaN.
        key = op, dtype, args, value.hex() if isinstance(value, float) else value
        with _interning:
            node = _interned.get(key)
            if node is None:
                node = _interned[key] = object.__new__(cls)
                node.op, node.dtype, node.args, node.value = op, dtype, args, value
        return node

    def __repr__(self) -> str:
        if self.op == "constant":
            return repr(self.value)
        if not self.args:
            return self.op if self.value is None else f"{self.op}{self.value}"
        return f"{self.op}({', '.join(map(repr, self.args))})"


_interned: weakref.WeakValueDictionary[object, Expr] = weakref.WeakValueDictionary()
_interning = threading.RLock()


def walk(
    roots: Iterable[Expr], below: Callable[[Expr], Sequence[Expr]] = lambda node: node.args
) -> list[Expr]:
    """Every node that `roots` reach through `below`, once, and after the nodes below it."""
    done: dict[Expr, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            done[node] = None
        elif node not in done:
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(below(node)))
    return list(done)


def rewrite(roots: Sequence[Expr], change: Callable[[Expr], Expr]) -> tuple[Expr, ...]:
    """`roots` rebuilt from the leaves up, with each rebuilt node passed through `change`."""
    new: dict[Expr, Expr] = {}
    for node in walk(roots):
        args = tuple(new[arg] for arg in node.args)
        new[node] = change(
            node if args == node.args else Expr(node.op, node.dtype, args, node.value)
        )
    return tuple(new[root] for root in roots)


def substitute(roots: Sequence[Expr], replacements: Mapping[Expr, Expr]) -> tuple[Expr, ...]:
    """`roots`, with all the given nodes replaced at once."""
    new = dict(replacements)
    for node in walk(roots, lambda node: () if node in replacements else node.args):
        if node not in new:
            new[node] = Expr(node.op, node.dtype, tuple(new[arg] for arg in node.args), node.value)
    return tuple(new[root] for root in roots)


def inline(roots: Sequence[Expr]) -> tuple[Expr, ...]:
    """`roots` without `call` nodes, ready for a backend."""
    return rewrite(roots, lambda node: node.args[0] if node.op == "call" else node)


def leaves(roots: Iterable[Expr], kind: Leaf) -> list[Expr]:
    """The leaves of one kind that `roots` read, by position."""
    return sorted((node for node in walk(roots) if node.op == kind), key=lambda node: node.value)
