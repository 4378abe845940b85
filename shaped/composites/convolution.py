"""Convolution and its two transposes.

A convolution ties three arrays: an image (batch, channels, height, width), a weight (filters,
channels / groups, rows, columns) and features (batch, filters, height, width). Each primitive
computes one of them from the other two, so the gradients of each are the other two primitives.

By default the windows are unfolded into the columns of a matrix, a tile at a time.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from shaped.composites.assembly import Assembler, Box, Multiplying, View, tiles, total
from shaped.dtypes import Dtype
from shaped.ir.layout import Layout
from shaped.ir.primitives import Program, Ref
from shaped.shapes.sliding import Slides


@dataclass(frozen=True)
class Convolving(Multiplying):
    """What the three primitives share. Whichever array is the result is dense."""

    image: Layout
    weight: Layout
    features: Layout
    slides: Slides
    groups: int

    @property
    def depth(self) -> int:
        """How many elements of the image one feature reads."""
        return math.prod(self.weight.sizes[1:])

    def _tiles(self) -> Iterator[Box]:
        """Parts of the features' batch, height and width."""
        batch, filters, *counts = self.features.sizes
        each = (self.groups * self.depth + filters) * self.wide.itemsize
        return tiles((batch, *counts), each, self.tile_bytes)

    def _filters(self, weight: View) -> View:
        return weight.reshaped(self.groups, weight.sizes[0] // self.groups, self.depth)

    def _columns(self, code: Assembler, box: Box, dtype: Dtype) -> tuple[View, View]:
        """Room for a tile's windows: as (batch, channels, *windows, *taps), and as matrices."""
        counts = [*map(len, box)]
        array = code.scratch(dtype, (self.image.sizes[1], *self.weight.sizes[2:], *counts))
        matrices = array.reshaped(self.groups, self.depth, math.prod(counts))
        return array.permuted(3, 0, 4, 5, 1, 2), matrices

    def _rows(self, code: Assembler, box: Box, dtype: Dtype) -> tuple[View, View]:
        """Room for a tile's features: as (batch, filters, *windows), and as matrices."""
        filters, counts = self.weight.sizes[0], [*map(len, box)]
        array = code.scratch(dtype, (filters, *counts))
        matrices = array.reshaped(self.groups, filters // self.groups, math.prod(counts))
        return array.permuted(1, 0, 2, 3), matrices

    def _pairs(
        self, image: View, columns: View, box: Box, disjoint: bool = False
    ) -> Iterator[tuple[View, View]]:
        """The parts of the image that a tile's windows hold, each with its place in `columns`."""
        batch, *windows = box
        along = [
            list(slide.by_tap(size, picked, disjoint=disjoint))
            for slide, size, picked in zip(self.slides, image.sizes[2:], windows, strict=True)
        ]
        for patches in itertools.product(*along):
            places = [
                range(x.windows.start - tile.start, x.windows.stop - tile.start)
                for x, tile in zip(patches, windows, strict=True)
            ]
            place = columns.part(None, None, *places, *(x.taps for x in patches))
            yield image.part(batch).windows(self.slides, patches), place

    def _unfolded(self, code: Assembler, image: View, box: Box) -> View:
        columns, matrices = self._columns(code, box, self.factor_type)
        pairs = list(self._pairs(image, columns, box))
        if sum(place.layout.elements for _, place in pairs) < columns.layout.elements:
            code.fill(matrices)
        for windows, place in pairs:
            code.copy(windows, place)
        return matrices

    def _gathered(self, code: Assembler, features: View, box: Box) -> View:
        rows, matrices = self._rows(code, box, self.factor_type)
        code.copy(features.part(box[0], None, *box[1:]), rows)
        return matrices


@dataclass(frozen=True)
class Convolution(Convolving):
    """The features, from the image, the weight and perhaps a bias for each filter."""

    bias: Layout | None = None

    def views(self) -> tuple[View, View, list[View], View]:
        """The call's buffers. The bias, if there is one, stretches over the features."""
        return _forward_views(self.image, self.weight, self.bias, self.features)

    def decompose(self) -> Program:
        code, (image, weight, bias, features) = Assembler("convolution", self), self.views()
        filters = self._filters(code.converted(weight, self.factor_type, dense=True))
        for box in self._tiles():
            with code.scope():
                rows, matrices = self._rows(code, box, self.wide)
                code.matmul(filters, self._unfolded(code, image, box), matrices)
                code.map(total, [rows, *bias], features.part(box[0], None, *box[1:]))
        return code.program()


@dataclass(frozen=True)
class TransposedConvolution(Convolving):
    """The image, from the features, the weight and perhaps a bias for each channel."""

    bias: Layout | None = None

    def views(self) -> tuple[View, View, list[View], View]:
        """The call's buffers. The bias, if there is one, stretches over the image."""
        return _forward_views(self.features, self.weight, self.bias, self.image)

    def decompose(self) -> Program:
        code, (features, weight, bias, out) = Assembler("conv_transpose", self), self.views()
        filters = self._filters(code.converted(weight, self.factor_type, dense=True))
        with code.writing(out, self.wide) as image:
            code.map(total, bias, image)
            for box in self._tiles():
                with code.scope():
                    columns, matrices = self._columns(code, box, self.wide)
                    code.matmul(filters.mT, self._gathered(code, features, box), matrices)
                    for windows, place in self._pairs(image, columns, box, disjoint=True):
                        code.add(place, windows)
        return code.program()


@dataclass(frozen=True)
class WeightGradient(Convolving):
    """The weight, from the image and the features."""

    def views(self) -> tuple[View, View, View]:
        """The call's buffers."""
        return View(Ref(0), self.image), View(Ref(1), self.features), View(Ref(2), self.weight)

    def decompose(self) -> Program:
        code, (image, features, out) = Assembler("convolution_backward", self), self.views()
        with code.writing(out, self.wide) as weight:
            filters = self._filters(weight)
            if not self.features.sizes[0]:
                code.fill(filters)
            for index, box in enumerate(self._tiles()):
                with code.scope():
                    share = code.scratch(self.wide, filters.sizes) if index else filters
                    columns = self._unfolded(code, image, box)
                    code.matmul(self._gathered(code, features, box), columns.mT, share)
                    if index:
                        code.add(share, filters)
        return code.program()


def _forward_views(
    source: Layout, weight: Layout, bias: Layout | None, out: Layout
) -> tuple[View, View, list[View], View]:
    offsets = [] if bias is None else [View(Ref(2), bias.spread((1,), 4))]
    return View(Ref(0), source), View(Ref(1), weight), offsets, View(Ref(2 + len(offsets)), out)
