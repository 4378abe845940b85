"""`Module`, and the chains that `>>` makes of modules."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Generic, ParamSpec, Protocol, Self, TypeVar, TypeVarTuple, overload

from shaped import dtypes
from shaped.dtypes import Floating
from shaped.nn import mode, tree
from shaped.nn.parameter import Buffer, Parameter, Variable
from shaped.nn.persistent import Persistent
from shaped.nn.ports import Port
from shaped.result import Result, attempt, twin
from shaped.tensor.device import Device
from shaped.tensor.ops import conversion
from shaped.tensor.ops.tracing import detach
from shaped.tensor.tensor import Tensor
from shaped.tensor.value import Value

P = ParamSpec("P")
R = TypeVarTuple("R")
Y = TypeVar("Y")
Forward = TypeVar("Forward")
Forward_co = TypeVar("Forward_co", covariant=True)
S = TypeVar("S", bound=tuple[Any, ...])
F = TypeVar("F", bound=Floating)
D = TypeVar("D")
A = TypeVar("A")
B = TypeVar("B")
In = TypeVar("In", bound=tuple[Any, ...])
Out = TypeVar("Out", bound=tuple[Any, ...])
Next = TypeVar("Next", bound=tuple[Any, ...])


class _HasForward(Protocol[Forward_co]):
    @property
    def forward(self) -> Forward_co: ...


class _TryForward:
    """`forward`, returning a device failure as an `Err`. A descriptor can take its signature."""

    def __get__(
        self, module: _HasForward[Callable[P, Y]], owner: object = None, /
    ) -> Callable[P, Result[Y]]:
        return self if module is None else twin(module.forward)


class Module(Persistent):
    """A class with attributes and a `forward` method. It needs no `super().__init__()`."""

    __slots__ = ()

    @property
    def __call__(self: _HasForward[Forward]) -> Forward:
        """`forward`, with its own signature."""
        return self.forward

    @property
    def forward_mut(self: _HasForward[Forward]) -> Forward:
        """`forward`, as one call inside a `training()` block."""
        module: Any = self

        def forward_mut(*args: object, **kwargs: object) -> object:
            with module.training():
                return module.forward(*args, **kwargs)

        return forward_mut  # type: ignore[return-value]

    try_forward = _TryForward()

    def training(self, *, stochastic: bool = True) -> AbstractContextManager[None, None]:
        """A block, in this thread, in which the parameters are traced.

        Dropout and batch statistics are on inside it, unless `stochastic` is false.
        """
        modules, variables = tree.contents(self)
        marks = [x._mark for x in variables.values() if isinstance(x, Parameter)]
        return mode.Training(marks, modules.values(), stochastic)

    @property
    def is_stochastic(self) -> bool:
        """Whether this module should now use dropout and batch statistics."""
        return id(self) in mode.current.stochastic

    def parameters(self) -> dict[str, Parameter]:
        """Every parameter by its path, such as `blocks.0.weight`. A tied one is listed once."""
        return tree.distinct(tree.contents(self).variables, Parameter)

    def buffers(self) -> dict[str, Buffer]:
        """Every buffer by its path."""
        return tree.distinct(tree.contents(self).variables, Buffer)

    def freeze(self) -> Self:
        """Take the parameters out of tracing and updates, and fix the batch statistics."""
        return self._set_frozen(True)

    def unfreeze(self) -> Self:
        """Undo `freeze`."""
        return self._set_frozen(False)

    def _set_frozen(self, frozen: bool) -> Self:
        for variable in tree.contents(self).variables.values():
            variable._frozen = frozen
        return self

    def to(self, device: Device, /) -> Self:
        """Move the parameters and buffers, in place. An optimizer's state follows them."""
        return self._convert(lambda x: conversion.to(x, device))

    def astype(self, dtype: type[Floating], /) -> Self:
        """Convert the floating-point parameters and buffers, in place."""
        dtypes.require("astype", dtypes.validate("astype", dtype), Floating, "dtype")
        return self._convert(
            lambda x: conversion.astype(x, dtype) if issubclass(x._spec.dtype, Floating) else x
        )

    def try_to(self, device: Device, /) -> Result[Self]:
        """`to`, returning a device failure as an `Err`. Nothing has moved then."""
        return attempt(self.to, device)

    def try_astype(self, dtype: type[Floating], /) -> Result[Self]:
        """`astype`, returning a device failure as an `Err`. Nothing has changed then."""
        return attempt(self.astype, dtype)

    def _convert(self, change: Callable[[Value], Value]) -> Self:
        variables = tree.distinct(tree.contents(self).variables, Variable).values()
        changed = [change(detach(variable)) for variable in variables]
        for variable, value in zip(variables, changed, strict=True):
            if value._spec is not variable._spec:
                variable._rebind(value._data, value._spec)
        return self

    def _connect(self, given: Port) -> Port:
        """Check what an earlier member of a chain gives, and say what this one gives on."""
        return ()

    def __rshift__(self, following: "Module", /) -> "Chain[Any, Any]":
        """The chain of this module and then `following`."""
        return Chain(self, following) if isinstance(following, Module) else NotImplemented


class Elementwise(Module):
    """A module whose result has its input's shape, so that it fits anywhere in a chain."""

    __slots__ = ()

    def forward(self, x: Tensor[S, F, D], /) -> Tensor[S, F, D]:
        """Apply the module."""
        raise NotImplementedError

    def _connect(self, given: Port) -> Port:
        return given

    @overload  # type: ignore[override]
    def __rshift__(self, following: "Layer[In, Out]", /) -> "Chain[In, Out]": ...
    @overload
    def __rshift__(self, following: "Elementwise", /) -> "Elementwise": ...
    def __rshift__(self, following: Module, /) -> Module:
        return super().__rshift__(following)


class Layer(Module, Generic[In, Out]):
    """A module that turns its input's last axes, `In`, into `Out`."""

    __slots__ = ()

    @overload  # type: ignore[override]
    def __rshift__(self, following: "Layer[Out, Next]", /) -> "Chain[In, Next]": ...
    @overload
    def __rshift__(self, following: Elementwise, /) -> "Chain[In, Out]": ...
    def __rshift__(self, following: Module, /) -> Module:
        return super().__rshift__(following)


class Chain(Layer[In, Out]):
    """Modules that are applied in turn. `>>` makes one, and a member's path is its index."""

    def __init__(self, *modules: Module) -> None:
        self._members: list[Any] = [
            member
            for module in modules
            for member in (module if type(module) is Chain else [module])
        ]
        self._connect(())

    def forward(
        self: "Chain[tuple[A], tuple[B]]", x: Tensor[tuple[*R, A], F, D], /
    ) -> Tensor[tuple[*R, B], F, D]:
        """Apply each member to the result of the one before."""
        value: Any = x
        for member in self._members:
            value = member.forward(value)
        return value  # type: ignore[no-any-return]

    def _connect(self, given: Port) -> Port:
        return functools.reduce(lambda port, member: member._connect(port), self._members, given)

    def _children(self) -> Iterable[tuple[object, object]]:
        return enumerate(self._members)

    def __getitem__(self, index: int, /) -> Module:
        return self._members[index]  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[Module]:
        return iter(self._members)

    def __len__(self) -> int:
        return len(self._members)
