"""DLPack for host arrays. NumPy does the work; this adds bfloat16, which NumPy refuses.

A bfloat16 array passes through NumPy as 16-bit unsigned integers, and its type code is changed
inside the capsule.
"""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shaped.dtypes import bf16

CPU = (1, 0)
"""DLPack's device type and id for the host."""

_UINT, _BFLOAT = 1, 4
_CODE_OFFSET = 20  # In a DLTensor: after the data pointer, the device and the rank.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: object) -> ctypes.c_uint8:
    name = _capsule_name(capsule)
    if name not in _TENSOR_OFFSETS:
        raise BufferError(f"not an unused DLPack capsule: {name!r}")
    address = _capsule_pointer(capsule, name) + _TENSOR_OFFSETS[name] + _CODE_OFFSET
    return ctypes.c_uint8.from_address(address)


def to_capsule(array: NDArray[Any], max_version: tuple[int, int] | None) -> Any:
    """A capsule that shares the array's memory."""
    if array.dtype.name != "bfloat16":
        return array.__dlpack__(max_version=max_version)
    capsule = array.view(np.uint16).__dlpack__(max_version=max_version)
    _type_code(capsule).value = _BFLOAT
    return capsule


class _Disguise:
    """A producer whose bfloat16 data is labelled as integers."""

    def __init__(self, producer: Any) -> None:
        self.producer = producer
        self.is_bfloat = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.producer.__dlpack__(**options)
        code = _type_code(capsule)
        if code.value == _BFLOAT:
            code.value, self.is_bfloat = _UINT, True
        return capsule


def to_array(producer: Any) -> NDArray[Any]:
    """The producer's data as an array, which shares its memory if that is on the host."""
    disguise = _Disguise(producer)
    on_host = producer.__dlpack_device__()[0] == CPU[0]
    array = np.from_dlpack(disguise) if on_host else np.from_dlpack(disguise, device="cpu")
    return array.view(bf16.type) if disguise.is_bfloat else array
