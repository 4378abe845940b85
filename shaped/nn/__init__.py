"""Modules, their parameters, and losses."""

from shaped.nn import activations, elementary, functions, ports
from shaped.nn.activation_names import Activation, build_activation
from shaped.nn.activations import *
from shaped.nn.convolution import Conv1d, Conv2d, ConvTranspose2d
from shaped.nn.dropout import Dropout
from shaped.nn.elementary import *
from shaped.nn.functions import *
from shaped.nn.linear import Linear
from shaped.nn.module import Chain, Elementwise, Layer, Module
from shaped.nn.parameter import Buffer, Parameter
from shaped.nn.prelu import PReLU, PReLU1d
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
    "Activation",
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
    "PReLU",
    "PReLU1d",
    "Parameter",
    "Upscale2d",
    "build_activation",
    "ports",
]
__all__ += activations.__all__
__all__ += elementary.__all__
__all__ += functions.__all__
