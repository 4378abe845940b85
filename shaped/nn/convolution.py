"""Convolutional layers."""

import math
from typing import Any, overload

from shaped import dims
from shaped.dims import Shape
from shaped.errors import ShapeError
from shaped.nn.module import Layer
from shaped.nn.parameter import Parameter
from shaped.nn.ports import Image, Ports, Signal, image, signal
from shaped.nn.typevars import D, F, H, In, N, Out, W, X, Y
from shaped.shapes import sliding
from shaped.shapes.sliding import Margins, Padding, PerAxis
from shaped.tensor.cpu import Cpu
from shaped.tensor.ops.convolving import conv1d, conv2d, conv_transpose2d, hashable
from shaped.tensor.tensor import Tensor
from shaped.tensor.value import Value


class _Filters:
    """The parameters and settings of a convolution. They start as PyTorch's do."""

    weight: Parameter
    bias: Parameter | None

    def _set_up(self, rank: int, settings: tuple[Any, ...], groups: int) -> sliding.Slides:
        self.kernel, self.stride, self.padding, self.dilation = map(hashable, settings)
        self.groups = sliding.whole_number(type(self).__name__, "groups", groups, least=1)
        return sliding.slides(type(self).__name__, rank, *settings)

    def _draw(self, whole: int, grouped: int, slides: sliding.Slides, bias: int | None) -> None:
        """A weight whose second axis has one group's share of `grouped`, and a bias."""
        op = type(self).__name__
        for channels in (dims.as_size(op, whole), dims.as_size(op, grouped)):
            if channels % self.groups:
                problem = f"{dims.describe_dim(channels)} channels do not divide into"
                raise ShapeError(op, f"{problem} {self.groups} groups")
        shape = (whole, dims.resized(grouped, grouped // self.groups), *(x.kernel for x in slides))
        bound = 1 / math.sqrt(math.prod(shape[1:]) or 1)

        def draw(shape: Shape) -> Parameter:
            return Parameter(Cpu().uniform(shape, low=-bound, high=bound))

        self.weight, self.bias = draw(shape), None if bias is None else draw((bias,))

    @property
    def _channels(self) -> tuple[int, int]:
        whole, share = self.weight.shape[:2]
        return whole, dims.resized(share, share * self.groups)

    @property
    def _settings(self) -> dict[str, Any]:
        return {
            "stride": self.stride,
            "padding": self.padding,
            "dilation": self.dilation,
            "groups": self.groups,
        }


class Conv1d(_Filters, Layer[Signal[In], Signal[Out]]):
    """`conv1d` with a learned weight, (out, in / groups, kernel), and bias."""

    weight: Parameter[tuple[Out, In, int]]
    bias: Parameter[tuple[Out]] | None

    def __init__(
        self,
        inputs: In,
        outputs: Out,
        /,
        kernel: PerAxis,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        slides = self._set_up(1, (kernel, stride, padding, dilation), groups)
        self._draw(outputs, inputs, slides, outputs if bias else None)

    @overload
    def forward(self, x: Tensor[tuple[N, In, W], F, D], /) -> Tensor[tuple[N, Out, W], F, D]: ...
    @overload
    def forward(self, x: Tensor[tuple[N, In, X], F, D], /) -> Tensor[tuple[N, Out, int], F, D]: ...
    def forward(self, x: Any, /) -> Any:
        """(Batch, In, Length) to (Batch, Out, Length)."""
        return conv1d(x, self.weight, self.bias, **self._settings)

    def _ports(self) -> Ports:
        outputs, inputs = self._channels
        return Ports(signal(inputs), signal(outputs))


class _OnImages(_Filters, Layer[Image[In], Image[Out]]):
    bias: Parameter[tuple[Out]] | None

    @overload
    def forward(
        self, x: Tensor[tuple[N, In, H, W], F, D], /
    ) -> Tensor[tuple[N, Out, H, W], F, D]: ...
    @overload
    def forward(
        self, x: Tensor[tuple[N, In, X, Y], F, D], /
    ) -> Tensor[tuple[N, Out, int, int], F, D]: ...
    def forward(self, x: Any, /) -> Any:
        """(Batch, In, Height, Width) to (Batch, Out, Height, Width)."""
        return self._convolve(x)

    def _convolve(self, x: Value) -> Value:
        raise NotImplementedError


class Conv2d(_OnImages[In, Out]):
    """`conv2d` with a learned weight, (out, in / groups, *kernel), and bias."""

    weight: Parameter[tuple[Out, In, int, int]]

    def __init__(
        self,
        inputs: In,
        outputs: Out,
        /,
        kernel: PerAxis,
        *,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        slides = self._set_up(2, (kernel, stride, padding, dilation), groups)
        self._draw(outputs, inputs, slides, outputs if bias else None)

    def _convolve(self, x: Value) -> Value:
        return conv2d(x, self.weight, self.bias, **self._settings)

    def _ports(self) -> Ports:
        outputs, inputs = self._channels
        return Ports(image(inputs), image(outputs))


class ConvTranspose2d(_OnImages[In, Out]):
    """`conv_transpose2d` with a learned weight, (in, out / groups, *kernel), and bias."""

    weight: Parameter[tuple[In, Out, int, int]]

    def __init__(
        self,
        inputs: In,
        outputs: Out,
        /,
        kernel: PerAxis,
        *,
        stride: PerAxis = 1,
        padding: Margins = 0,
        output_padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        slides = self._set_up(2, (kernel, stride, padding, dilation), groups)
        self.output_padding = sliding.output_padding("ConvTranspose2d", output_padding, slides)
        self._draw(inputs, outputs, slides, outputs if bias else None)

    def _convolve(self, x: Value) -> Value:
        extra = self.output_padding
        return conv_transpose2d(x, self.weight, self.bias, output_padding=extra, **self._settings)

    def _ports(self) -> Ports:
        return Ports(*map(image, self._channels))
