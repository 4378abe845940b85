"""Ops along the last axis, for the modules in `nn`. Each sees a signal as an image of one row."""

from collections.abc import Callable
from typing import Any

from shaped.shapes import sliding
from shaped.shapes.sliding import Margins, Padding, PerAxis, Slide
from shaped.tensor.ops.convolving import conv_transpose2d
from shaped.tensor.ops.views import regrouped
from shaped.tensor.value import Value, spec_of


def conv_transpose1d(
    x: Value,
    weight: Value,
    /,
    bias: Value | None,
    *,
    stride: PerAxis,
    padding: Margins,
    output_padding: PerAxis,
    dilation: PerAxis,
    groups: int,
) -> Value:
    """The transpose of `conv1d`, with a `weight` of shape (in, out / groups, kernel)."""
    op = "ConvTranspose1d"
    before, filters = spec_of(op, x).shape, spec_of(op, weight).shape
    slides = sliding.slides(op, 1, sliding.kernel_of(op, filters, 1), stride, padding, dilation)
    extra = sliding.output_padding(op, output_padding, slides)
    shape = sliding.transposed_convolution(op, before, filters, slides, groups, extra)
    operands, settings = (_as_row(x), _as_row(weight), bias), _along_a_row(*slides)
    y = conv_transpose2d(*operands, output_padding=(0, *extra), groups=groups, **settings)
    return regrouped(y, shape)


def pool1d(
    op: str,
    pool2d: Callable[..., Value],
    x: Value,
    kernel: PerAxis,
    *,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    ceil_mode: bool,
    **more: object,
) -> Value:
    """What one of the pools of images does, along the last axis alone."""
    shape, (slide,) = spec_of(op, x).shape, sliding.slides(op, 1, kernel, stride, padding, dilation)
    (length,) = sliding.slid(op, shape, (slide,), ceil_mode)
    y = pool2d(_as_row(x), (1, slide.kernel), ceil_mode=ceil_mode, **_along_a_row(slide), **more)
    return regrouped(y, (*shape[:-1], length))


def _as_row(x: Value) -> Value:
    *lead, length = x._spec.shape
    return regrouped(x, (*lead, 1, length))


def _along_a_row(slide: Slide) -> dict[str, Any]:
    return {
        "stride": (1, slide.stride),
        "padding": (0, (slide.before, slide.after)),
        "dilation": (1, slide.dilation),
    }
