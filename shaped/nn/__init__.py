"""Modules, their parameters, and losses."""

from shaped.nn import activations, functions, ports
from shaped.nn.activations import *
from shaped.nn.convolution import Conv1d, Conv2d, ConvTranspose2d
from shaped.nn.dropout import Dropout
from shaped.nn.functions import *
from shaped.nn.linear import Linear
from shaped.nn.module import Chain, Elementwise, Layer, Module
from shaped.nn.parameter import Buffer, Parameter
from shaped.nn.resampling import (
    AvgPool2d,
    AvgPoolGlobal,
    MaxPool2d,
    MaxPoolGlobal,
    MinPool2d,
    MinPoolGlobal,
    Upscale2d,
)

__all__ = [
    "AvgPool2d",
    "AvgPoolGlobal",
    "Buffer",
    "Chain",
    "Conv1d",
    "Conv2d",
    "ConvTranspose2d",
    "Dropout",
    "Elementwise",
    "Layer",
    "Linear",
    "MaxPool2d",
    "MaxPoolGlobal",
    "MinPool2d",
    "MinPoolGlobal",
    "Module",
    "Parameter",
    "Upscale2d",
    "ports",
]
__all__ += activations.__all__
__all__ += functions.__all__
