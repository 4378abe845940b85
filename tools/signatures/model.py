"""What a family file says about an op."""

import enum
import importlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any


class Home(enum.Flag):
    """Where an op is published."""

    METHOD = enum.auto()
    FUNCTION = enum.auto()
    NN = enum.auto()
    DEVICE = enum.auto()
    OPERATOR = enum.auto()


METHOD, FUNCTION, NN, DEVICE, OPERATOR = Home
EVERYWHERE = ~Home(0)

DType, Number, Floating, Integer, bool_ = "DType", "Number", "Floating", "Integer", "bool_"


class Default(str):
    """The type of a parameter that may be left out. Any other type makes it required."""


OMITTED = "omitted"
"""In place of a type: this overload does not have the parameter."""


class Case:
    """One overload: the type of the result, and of some parameters by name.

    The type of `*args` is a list, with one type for each argument, or else one type for them all.
    If a case does not mention `*args`, it takes none.
    """

    def __init__(
        self,
        result: str,
        /,
        *,
        family: str | None = None,
        only: Home = EVERYWHERE,
        **parameters: str | Sequence[str],
    ) -> None:
        self.result = result
        self.family = family
        """Overrides the op's family."""
        self.only = only
        self.parameters = parameters


@dataclass(frozen=True)
class Op:
    """A function of `shaped.tensor.ops` or `shaped.tensor`, as `module.function`, and its types."""

    path: str
    cases: Sequence[Case]
    family: str = DType
    """What the dtype `E` of the cases may be."""
    _: KW_ONLY
    homes: Home = METHOD | FUNCTION
    alias: str | None = None
    """The public name, if it is not the function's."""
    operator: str | None = None
    """`"add"` also binds it as `__add__`."""
    reflected: bool = False
    """Whether to bind `__radd__` too. The cases must then hold for swapped operands."""
    unknown_rank: bool = True
    """Whether to add a case for an operand of unknown rank, with a result of unknown rank."""
    first_fit: bool = False
    """Whether cases overlap on purpose, so that a receiver that holds `Any` takes the first too."""

    @property
    def name(self) -> str:
        """The public name."""
        return self.alias or self.path.rpartition(".")[2]

    @property
    def module(self) -> str:
        """The full name of the module that defines it."""
        short = self.path.partition(".")[0]
        in_ops = importlib.util.find_spec(f"shaped.tensor.ops.{short}")
        return in_ops.name if in_ops else f"shaped.tensor.{short}"

    @property
    def function(self) -> Callable[..., Any]:
        """The op itself."""
        module = importlib.import_module(self.module)
        function: Callable[..., Any] = getattr(module, self.path.partition(".")[2])
        return function
