"""Tensors and deep learning, in which a wrong shape is a type error."""

from shaped import checkpoint, data, nn, optim, scalar
from shaped.checking import checked
from shaped.dims import Dim, One, Prod, Sum
from shaped.dtypes import (
    DType,
    Floating,
    Integer,
    Number,
    bf16,
    bool_,
    f16,
    f32,
    f64,
    i8,
    i16,
    i32,
    i64,
    u8,
)
from shaped.errors import (
    CheckpointError,
    DeviceError,
    DeviceMismatch,
    DeviceUnavailable,
    DtypeError,
    ExportError,
    JitError,
    KernelError,
    OutOfMemory,
    ShapedError,
    ShapeError,
    TapeError,
)
from shaped.replay import RecordingWarning, jit
from shaped.result import Err, Ok, Result, attempt
from shaped.tensor import functions as _functions
from shaped.tensor.cpu import Cpu
from shaped.tensor.cuda import Cuda
from shaped.tensor.custom import pointwise
from shaped.tensor.device import Device
from shaped.tensor.discovery import device, from_dlpack
from shaped.tensor.functions import *
from shaped.tensor.generator import seed
from shaped.tensor.gradients import Gradients
from shaped.tensor.tensor import Tensor

__all__ = [
    "CheckpointError",
    "Cpu",
    "Cuda",
    "DType",
    "Device",
    "DeviceError",
    "DeviceMismatch",
    "DeviceUnavailable",
    "Dim",
    "DtypeError",
    "Err",
    "ExportError",
    "Floating",
    "Gradients",
    "Integer",
    "JitError",
    "KernelError",
    "Number",
    "Ok",
    "One",
    "OutOfMemory",
    "Prod",
    "RecordingWarning",
    "Result",
    "ShapeError",
    "ShapedError",
    "Sum",
    "TapeError",
    "Tensor",
    "attempt",
    "bf16",
    "bool_",
    "checked",
    "checkpoint",
    "data",
    "device",
    "f16",
    "f32",
    "f64",
    "from_dlpack",
    "i8",
    "i16",
    "i32",
    "i64",
    "jit",
    "nn",
    "optim",
    "pointwise",
    "scalar",
    "seed",
    "u8",
]
__all__ += _functions.__all__
