"""Trained models as ONNX files and TensorRT engines, in floating point or int8."""

# A model is run at many sizes of its dynamic dims (`probing`, `recording`). The runs are merged
# into one, whose sizes vary (`varying`), and `converters` turn its ops into nodes (`graph`).

from shaped.export.building import tensorrt
from shaped.export.converters.custom import Builder, register
from shaped.export.engine import Engine
from shaped.export.quantizing import calibrate
from shaped.export.writing import onnx

__all__ = ["Builder", "Engine", "calibrate", "onnx", "register", "tensorrt"]
