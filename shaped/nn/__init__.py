"""Modules, their parameters, and losses."""

from shaped.nn import activations, functions, ports
from shaped.nn.activations import *
from shaped.nn.dropout import Dropout
from shaped.nn.functions import *
from shaped.nn.linear import Linear
from shaped.nn.module import Chain, Elementwise, Layer, Module
from shaped.nn.parameter import Buffer, Parameter

__all__ = [
    "Buffer",
    "Chain",
    "Dropout",
    "Elementwise",
    "Layer",
    "Linear",
    "Module",
    "Parameter",
    "ports",
]
__all__ += activations.__all__
__all__ += functions.__all__
