"""Activations and other functions of one element."""

import operator

from shaped.dtypes import Number
from shaped.formulas import activations as formulas
from shaped.ir import scalar
from shaped.tensor.lifting import unary

relu = unary(formulas.relu)
sigmoid = unary(formulas.sigmoid)
fast_gelu = unary(formulas.fast_gelu)
tanh = unary(scalar.tanh)
exp = unary(scalar.exp)
log = unary(scalar.log)
sqrt = unary(scalar.sqrt)
abs = unary(operator.abs, Number, doc="|x|. The gradient at 0 is 0.")
