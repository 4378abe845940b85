"""Convolution. As in every framework, it is a cross-correlation: the kernel is not flipped."""

from shaped import dtypes
from shaped.composites.convolution import Convolution, TransposedConvolution, WeightGradient
from shaped.dims import Shape
from shaped.dtypes import Floating
from shaped.ir.layout import Layout
from shaped.records import record
from shaped.shapes import matching, sliding
from shaped.shapes.sliding import Margins, Padding, PerAxis, Slide, Slides, hashable
from shaped.tensor.dispatch import apply
from shaped.tensor.ops.views import summing
from shaped.tensor.plan import Op, Partial, Plan, Planned, Specs, each, operation
from shaped.tensor.spec import Spec, common_device
from shaped.tensor.value import Value


def conv1d(
    x: Value,
    weight: Value,
    /,
    bias: Value | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Value:
    """(batch, in, length) convolved with a `weight` of shape (out, in / groups, kernel)."""
    op = _conv1d(*map(hashable, (stride, padding, dilation, groups)))
    return apply(op, (x, weight) if bias is None else (x, weight, bias))


def conv2d(
    x: Value,
    weight: Value,
    /,
    bias: Value | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Value:
    """(batch, in, height, width) convolved with a `weight` of shape (out, in / groups, *kernel)."""
    op = _conv2d(*map(hashable, (stride, padding, dilation, groups)))
    return apply(op, (x, weight) if bias is None else (x, weight, bias))


def conv_transpose2d(
    x: Value,
    weight: Value,
    /,
    bias: Value | None = None,
    *,
    stride: PerAxis = 1,
    padding: Margins = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Value:
    """The transpose of `conv2d`, with a `weight` of shape (in, out / groups, *kernel)."""
    op = _conv_transpose2d(*map(hashable, (stride, padding, dilation, groups, output_padding)))
    return apply(op, (x, weight) if bias is None else (x, weight, bias))


@operation
def _conv1d(specs: Specs, *settings: object) -> Plan:
    return _convolve("conv1d", 1, specs, *settings)


@operation
def _conv2d(specs: Specs, *settings: object) -> Plan:
    return _convolve("conv2d", 2, specs, *settings)


def _convolve(op: str, rank: int, specs: Specs, *settings: object) -> Plan:
    x, weight, *_ = specs
    slides, groups = _checked(op, rank, specs, *settings)
    shape = sliding.convolution(op, x.shape, weight.shape, slides, groups)
    tie = _Tie(x.shape, weight.shape, _with_bias(op, shape, rank, specs), slides, groups)
    return tie.find_features(specs)


@operation
def _conv_transpose2d(specs: Specs, *settings: object) -> Plan:
    (x, weight, *_), op = specs, "conv_transpose2d"
    slides, groups = _checked(op, 2, specs, *settings[:-1])
    extra = sliding.output_padding(op, settings[-1], slides)
    shape = sliding.transposed_convolution(op, x.shape, weight.shape, slides, groups, extra)
    tie = _Tie(_with_bias(op, shape, 2, specs), weight.shape, x.shape, slides, groups)
    return tie.find_image(specs)


def _checked(op: str, rank: int, specs: Specs, *settings: object) -> tuple[Slides, int]:
    dtypes.require(op, dtypes.common(op, *(x.dtype for x in specs)), Floating)
    common_device(op, specs)
    stride, padding, dilation, groups = settings
    kernel = sliding.kernel_of(op, specs[1].shape, rank)
    slides = sliding.slides(op, rank, kernel, stride, padding, dilation)
    return slides, sliding.whole_number(op, "groups", groups, least=1)


def _with_bias(op: str, shape: Shape, rank: int, specs: Specs) -> Shape:
    channels = shape[-rank - 1 : -rank]
    for bias in specs[2:]:
        channels = matching.same(op, channels, bias.shape)
    return (*shape[: -rank - 1], *channels, *shape[-rank:])


@record
class _Tie:
    """The three shapes that a convolution ties. Each plan finds one array from the other two."""

    image: Shape
    weight: Shape
    features: Shape
    slides: Slides
    groups: int

    def find_features(self, specs: Specs) -> Plan:
        image, weight, *bias = specs
        out = _result(self.features, specs)
        work = Convolution(*self._fields(image, weight, out), *(x.layout for x in bias))
        by_image, by_weight = Planned(self.find_image), Planned(self.find_weight)
        backward = each(
            Partial(lambda g, weight: apply(by_image, (g, weight)), saves=(1,)),
            Partial(lambda g, image: apply(by_weight, (image, g)), saves=(0,)),
            *(self._bias_gradient(out, x) for x in bias),
        )
        return Plan(out, work, backward)

    def find_image(self, specs: Specs) -> Plan:
        features, weight, *bias = specs
        out = _result(self.image, specs)
        work = TransposedConvolution(
            *self._fields(out, weight, features), *(x.layout for x in bias)
        )
        by_features, by_weight = Planned(self.find_features), Planned(self.find_weight)
        backward = each(
            Partial(lambda g, weight: apply(by_features, (g, weight)), saves=(1,)),
            Partial(lambda g, features: apply(by_weight, (g, features)), saves=(0,)),
            *(self._bias_gradient(out, x) for x in bias),
        )
        return Plan(out, work, backward)

    def find_weight(self, specs: Specs) -> Plan:
        out = _result(self.weight, specs)
        work = WeightGradient(*self._fields(specs[0], out, specs[1]))
        by_image, by_features = Planned(self.find_image), Planned(self.find_features)
        backward = each(
            Partial(lambda g, features: apply(by_image, (features, g)), saves=(1,)),
            Partial(lambda g, image: apply(by_features, (image, g)), saves=(0,)),
        )
        return Plan(out, work, backward)

    def _fields(
        self, image: Spec, weight: Spec, features: Spec
    ) -> tuple[Layout, Layout, Layout, Slides, int]:
        """A missing batch axis has one image, and a sequence is an image of one row."""
        places = (0, 1, 3) if len(self.slides) == 1 else (0, 1, 2, 3)
        a, b, c = (x.layout.spread(places[-len(x.shape) :], 4) for x in (image, weight, features))
        return a, b, c, (Slide(1), *self.slides)[-2:], self.groups

    def _bias_gradient(self, out: Spec, bias: Spec) -> Partial:
        total: Op = summing(out.shape, bias, (len(out.shape) - len(self.slides) - 1,))
        return Partial(lambda g: apply(total, (g,)))


def _result(shape: Shape, specs: Specs) -> Spec:
    return Spec(shape, specs[0].dtype, common_device("convolution", specs))
