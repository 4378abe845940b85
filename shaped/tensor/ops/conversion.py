"""Changing a tensor's dtype or device."""

from shaped import dtypes
from shaped.dtypes import Dtype
from shaped.ir.backend import Transfer
from shaped.ir.scalar import element
from shaped.tensor.dispatch import apply
from shaped.tensor.plan import Partial, Plan, Specs, each, operation
from shaped.tensor.spec import Place, Spec
from shaped.tensor.sweep import Sweep, per_point, suffix
from shaped.tensor.value import Value

_UNCHANGED = each(Partial(lambda g: g))


def astype(x: Value, /, dtype: Dtype) -> Value:
    """`x` in another dtype. Floats become integers by truncating and saturating; NaN gives 0."""
    return apply(_astype(dtype), (x,))


def to(x: Value, /, device: Place) -> Value:
    """`x` on another device. Its gradient flows back."""
    return apply(_to(device), (x,))


def snapshot(x: Value) -> Value:
    """A view of `x` as it is now. An op with nothing to do must not return a parameter itself."""
    return astype(x, x._spec.dtype)


def dense(x: Value) -> Value:
    """`x` in row-major memory of its own."""
    return apply(_copy(), (x,))


@operation
def _astype(specs: Specs, dtype: Dtype) -> Plan:
    (x,) = specs
    if dtypes.validate("astype", dtype) is x.dtype:
        return Plan(x, None, _UNCHANGED)
    return _convert("astype", x, dtype)


@operation
def _copy(specs: Specs) -> Plan:
    return _convert("copy", specs[0], specs[0].dtype)


def _convert(name: str, x: Spec, dtype: Dtype) -> Plan:
    out = per_point(element(0, x.dtype), dtype, x.shape)
    return Sweep(name, x.shape, (suffix(x.shape, x.shape),), (out,)).plan((x,))


@operation
def _to(specs: Specs, device: Place) -> Plan:
    (x,) = specs
    if not isinstance(device, Place):
        fix = (
            "shaped.device gives the one of that name"
            if isinstance(device, str)
            else "For a dtype, use astype"
        )
        given = getattr(device, "__name__", repr(device))
        raise TypeError(f"to: takes a device such as Cpu(), not {given}. {fix}.")
    if device is x.device:
        return Plan(x, None, _UNCHANGED)
    work = Transfer(x.layout, x.device.backend)
    return Plan(Spec(x.shape, x.dtype, device), work, each(Partial(lambda g: to(g, x.device))))
