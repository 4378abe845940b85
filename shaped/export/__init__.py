"""Trained models as ONNX files and TensorRT engines, in floating point or int8.

A model is run at several sizes of its dynamic dims (`probing`, `recording`). The runs are merged
into one, whose sizes vary (`varying`), and `converters` turn each of its ops into nodes (`graph`).
"""

from shaped.export.building import tensorrt
from shaped.export.call import Call
from shaped.export.converters import register
from shaped.export.engine import Engine
from shaped.export.graph import Graph, Wire
from shaped.export.quantizing import calibrate
from shaped.export.writing import onnx

__all__ = ["Call", "Engine", "Graph", "Wire", "calibrate", "onnx", "register", "tensorrt"]
