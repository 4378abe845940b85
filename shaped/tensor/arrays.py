"""Tensors from Python and NumPy data, and back."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from shaped import dtypes
from shaped.backends.host import HostBackend, view
from shaped.dims import Shape, describe
from shaped.dtypes import Dtype, Floating, Integer, f32, i64
from shaped.errors import DtypeError, OutOfMemory, ShapeError
from shaped.shapes.axes import MAX_RANK, check_limits
from shaped.tensor import dlpack
from shaped.tensor.observing import observer
from shaped.tensor.spec import Place, Spec
from shaped.tensor.value import Value, new, spec_of


def tensor(device: Place, /, data: object, dtype: Dtype | None = None) -> Value:
    """A copy of `data`: a number, nested lists, an array, or anything with `__dlpack__`.

    Without a `dtype` an array keeps its own, Python floats become `f32`, and Python ints `i64`.
    The dims have no names until `named` gives them some.
    """
    if dtype is not None:
        dtypes.validate("tensor", dtype)
    try:
        array = _as_array(data)
        check_limits("tensor", array.shape)
        if _is_python(data) and not (dtype and issubclass(dtype, Floating)):
            array = _with_exact_ints(data, array, dtype)
        dtype = dtype or _default_dtype(data, array)
        return upload(device, _converted(array, dtype), dtype, array.shape)
    except MemoryError as error:
        raise OutOfMemory(f"tensor: {error}") from None


def upload(device: Place, array: NDArray[Any], dtype: Dtype, shape: Shape) -> Value:
    """A tensor with the contents of an array that already has the right type and sizes."""
    spec = Spec(shape, dtype, device)
    data = device.backend.pool.allocate(spec.layout.nbytes)
    device.backend.upload(array, data)
    return new(data, spec)


def _as_array(data: Any) -> NDArray[Any]:
    if isinstance(data, Value):
        return numpy(data)
    if hasattr(data, "mask") and isinstance(data, np.ma.MaskedArray):
        raise DtypeError("tensor: a masked array would lose its mask. Call filled(value) first.")
    if hasattr(data, "__dlpack__") and not isinstance(data, np.ndarray):
        return dlpack.to_array(data)
    try:
        array = np.asarray(data)
    except ValueError:
        raise ShapeError("tensor", _raggedness(data, "data")) from None
    if array.dtype.kind in "cOSUMmT" or (
        array.dtype.kind == "V" and array.dtype.name != "bfloat16"
    ):
        raise DtypeError(f"tensor: takes real numbers and bools, not {_culprit(array)}")
    return array


def _culprit(array: NDArray[Any]) -> str:
    if array.dtype != object:
        return "text" if array.dtype.kind in "SUT" else str(array.dtype)
    for item in array.flat:
        if not isinstance(item, int | float):
            return type(item).__name__
        if isinstance(item, int) and item not in dtypes.integer_range(i64):
            return "an int of more than 64 bits"
    return "an object array. Convert it with astype first."


def _raggedness(data: Any, path: str, depth: int = 0) -> str:
    """Say where nested lists first disagree in shape."""
    if depth > MAX_RANK:
        return f"the lists are nested deeper than the rank limit of {MAX_RANK}"
    shapes = []
    for i, item in enumerate(data):
        try:
            shapes.append(np.shape(item))
        except ValueError:
            return _raggedness(item, f"{path}[{i}]", depth + 1)
        if shapes[i] != shapes[0]:
            first, other = describe(shapes[0]), describe(shapes[i])
            return f"the data is ragged: {path}[0] has shape {first}, and {path}[{i}] has {other}"
    return _raggedness(data, path, MAX_RANK + 1)


def _is_python(data: object) -> bool:
    """Whether `data` holds Python's own numbers, going by the first."""
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return isinstance(data, int | float | list | tuple) and not isinstance(data, np.generic)


def _with_exact_ints(data: object, array: NDArray[Any], dtype: Dtype | None) -> NDArray[Any]:
    """`array`, unless NumPy has turned large ints into floats to find one type for them all."""
    if array.dtype not in (np.float64, np.uint64) or not (np.abs(array) >= 2.0**53).any():
        return array
    exact = np.array(data, object)
    wants_ints = dtype is not None and issubclass(dtype, Integer) and np.isfinite(array).all()
    if not wants_ints and not all(isinstance(item, int) for item in exact.flat):
        return array
    for item in exact.flat:
        if int(item) not in dtypes.integer_range(i64):
            raise DtypeError(f"tensor: {item} is not a value of {(dtype or i64).__name__}")
    return exact.astype(np.int64)


def _default_dtype(data: object, array: NDArray[Any]) -> Dtype:
    if _is_python(data) and array.dtype == np.float64:
        return f32
    return dtypes.from_numpy("tensor", array.dtype)


def _converted(array: NDArray[Any], dtype: Dtype) -> NDArray[Any]:
    """`array` as `dtype`. Floats may round, but an integer type must hold each whole part."""
    if issubclass(dtype, Integer) and array.size and not np.can_cast(array.dtype, dtype.type):
        span = dtypes.integer_range(dtype)
        for extreme in (array.min().item(), array.max().item()):
            if not span.start - 1 < extreme < span.stop:
                raise DtypeError(f"tensor: {extreme} is not a value of {dtype.__name__}")
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(dtype.type, copy=False)


def numpy(x: Value, /, *, copy: bool = True) -> NDArray[Any]:
    """The elements as a new array. With `copy=False`, a read-only view of a CPU tensor's memory."""
    if copy:
        return _download("numpy", x)
    array = shared(x)
    array.flags.writeable = False
    return array


def _download(op: str, x: Value) -> NDArray[Any]:
    spec = spec_of(op, x)
    observer().left_device(op)
    try:
        return spec.device.backend.download(x._data, spec.layout)
    except MemoryError as error:
        raise OutOfMemory(f"{op}: {error}") from None


def shared(x: Value) -> NDArray[Any]:
    """An array over the tensor's own memory, which the library then never reuses or overwrites."""
    device = spec_of("numpy", x).device
    observer().left_device("numpy")
    if not isinstance(device.backend, HostBackend):
        raise ValueError(f"a tensor on {device!r} cannot become an array without a copy")
    x._data.disown()
    return view(x._data, x._spec.layout)


def as_arrays(value: Any) -> Any:
    """`value`, with an array in place of each tensor in it."""
    if type(value) in (list, tuple):
        return type(value)(map(as_arrays, value))
    return numpy(value) if isinstance(value, Value) else value


def item(x: Value, /) -> Any:
    """The value of a 0-d tensor, as a Python number."""
    return number("item", x)


def number(op: str, x: Value) -> Any:
    """`item`, with its errors under the name `op`."""
    spec = spec_of(op, x)
    if spec.shape:
        problem = f"needs a 0-d tensor, not {describe(spec.shape)}. Reduce or index it first."
        raise ShapeError(op, problem, spec.shape)
    return _listed(op, x)


def tolist(x: Value, /) -> Any:
    """The elements as nested lists of Python numbers."""
    return _listed("tolist", x)


def _listed(op: str, x: Value) -> Any:
    array = _download(op, x)
    return (array.astype(np.float64) if issubclass(x._spec.dtype, Floating) else array).tolist()
