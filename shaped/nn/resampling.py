"""Layers that change an image's height and width, and keep its channels."""

from collections.abc import Sequence
from typing import Any, cast, overload

from shaped.dims import Shape, describe
from shaped.errors import ShapeError
from shaped.nn.module import Layer
from shaped.nn.ports import Image, Kept, Ports, image
from shaped.nn.typevars import C, D, F, H, R, W, X, Y
from shaped.shapes import sliding
from shaped.shapes.resizing import UpscaleMode
from shaped.shapes.sliding import Padding, PerAxis
from shaped.tensor.ops import upscaling
from shaped.tensor.ops.convolving import hashable
from shaped.tensor.ops.pooling import avg_pool2d, max_pool2d, min_pool2d
from shaped.tensor.ops.reductions import mean
from shaped.tensor.ops.views import regrouped
from shaped.tensor.tensor import Tensor
from shaped.tensor.value import Value, spec_of


class _Resampling(Layer[Image[Kept], Image[Kept]]):
    @overload
    def forward(self, x: Tensor[tuple[*R, H, W], F, D], /) -> Tensor[tuple[*R, H, W], F, D]: ...
    @overload
    def forward(self, x: Tensor[tuple[*R, X, Y], F, D], /) -> Tensor[tuple[*R, int, int], F, D]: ...
    def forward(self, x: Any, /) -> Any:
        """(..., Height, Width) to another height and width."""
        return self._resample(x)

    def _resample(self, x: Value) -> Value:
        raise NotImplementedError

    def _ports(self) -> Ports:
        return Ports(image(Kept), image(Kept))


class _Pool(_Resampling):
    def __init__(
        self,
        kernel: PerAxis,
        *,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
    ) -> None:
        settings = kernel, kernel if stride is None else stride, padding, dilation
        sliding.pool_slides(type(self).__name__, *settings)
        self.kernel, self.stride, self.padding, self.dilation = map(hashable, settings)
        self.ceil_mode = ceil_mode

    @property
    def _settings(self) -> dict[str, Any]:
        return {
            "stride": self.stride,
            "padding": self.padding,
            "dilation": self.dilation,
            "ceil_mode": self.ceil_mode,
        }


class MaxPool2d(_Pool):
    """`max_pool2d`: the largest element of each window. `stride` defaults to `kernel`."""

    def _resample(self, x: Value) -> Value:
        return max_pool2d(x, self.kernel, **self._settings)


class MinPool2d(_Pool):
    """`min_pool2d`: the smallest element of each window. `stride` defaults to `kernel`."""

    def _resample(self, x: Value) -> Value:
        return min_pool2d(x, self.kernel, **self._settings)


class AvgPool2d(_Pool):
    """`avg_pool2d`: the mean of each window. `stride` defaults to `kernel`."""

    def __init__(
        self,
        kernel: PerAxis,
        *,
        stride: PerAxis | None = None,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(
            kernel, stride=stride, padding=padding, dilation=dilation, ceil_mode=ceil_mode
        )
        self.count_include_pad = count_include_pad

    def _resample(self, x: Value) -> Value:
        counted = self.count_include_pad
        return avg_pool2d(x, self.kernel, count_include_pad=counted, **self._settings)


class Upscale2d(_Resampling):
    """`upscale2d`: images resized to `size` or by `scale_factor`."""

    def __init__(
        self,
        *,
        size: PerAxis | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: UpscaleMode = "nearest",
        align_corners: bool = False,
    ) -> None:
        upscaling.settings("Upscale2d", size, scale_factor, mode, align_corners)
        self.size, self.scale_factor = hashable(size), hashable(scale_factor)
        self.mode, self.align_corners = mode, align_corners

    def _resample(self, x: Value) -> Value:
        return upscaling.upscale2d(
            x,
            size=self.size,
            scale_factor=self.scale_factor,
            mode=self.mode,
            align_corners=self.align_corners,
        )


class _GlobalPool(Layer[Image[Kept], tuple[Kept]]):
    __slots__ = ()

    def forward(self, x: Tensor[tuple[*R, C, X, Y], F, D], /) -> Tensor[tuple[*R, C], F, D]:
        """(..., Channels, Height, Width) to (..., Channels)."""
        op, shape = type(self).__name__, spec_of(type(self).__name__, x).shape
        if len(shape) < 3 or 0 in shape[-2:]:
            raise ShapeError(op, f"takes (..., channels, height, width), not {describe(shape)}")
        return cast("Tensor[tuple[*R, C], F, D]", self._pool(x, shape))

    def _pool(self, x: Value, shape: Shape) -> Value:
        raise NotImplementedError

    def _ports(self) -> Ports:
        return Ports(image(Kept), (Kept,))


class AvgPoolGlobal(_GlobalPool):
    """The mean of each channel."""

    __slots__ = ()

    def _pool(self, x: Value, shape: Shape) -> Value:
        return mean(x, -2, -1)


class MaxPoolGlobal(_GlobalPool):
    """The largest element of each channel, by the rules of `max_pool2d`."""

    __slots__ = ()

    def _pool(self, x: Value, shape: Shape) -> Value:
        return regrouped(max_pool2d(x, shape[-2:]), shape[:-2])


class MinPoolGlobal(_GlobalPool):
    """The smallest element of each channel, by the rules of `min_pool2d`."""

    __slots__ = ()

    def _pool(self, x: Value, shape: Shape) -> Value:
        return regrouped(min_pool2d(x, shape[-2:]), shape[:-2])
