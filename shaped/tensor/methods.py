"""The ops, bound as methods of `Tensor` and `Device`."""

from typing import Generic, TypeVar

from shaped.result import twin
from shaped.tensor import arrays
from shaped.tensor.ops import (
    activations,
    arithmetic,
    conversion,
    creation,
    gathering,
    joining,
    logic,
    naming,
    products,
    reductions,
    rows,
    slicing,
    tracing,
    views,
)
from shaped.tensor.spec import Place
from shaped.tensor.value import Value

S = TypeVar("S")
E = TypeVar("E")
D = TypeVar("D")


def _reflected(op):
    return lambda x, other: op(other, x)


class TensorMethods(Value, Generic[S, E, D]):
    __slots__ = ()
    add = arithmetic.add
    try_add = twin(add)
    sub = arithmetic.sub
    try_sub = twin(sub)
    mul = arithmetic.mul
    try_mul = twin(mul)
    div = arithmetic.div
    try_div = twin(div)
    floor_divide = arithmetic.floor_divide
    try_floor_divide = twin(floor_divide)
    remainder = arithmetic.remainder
    try_remainder = twin(remainder)
    maximum = arithmetic.maximum
    try_maximum = twin(maximum)
    minimum = arithmetic.minimum
    try_minimum = twin(minimum)
    neg = arithmetic.neg
    try_neg = twin(neg)
    pow = arithmetic.pow
    try_pow = twin(pow)
    clamp = arithmetic.clamp
    try_clamp = twin(clamp)
    eq = logic.eq
    try_eq = twin(eq)
    ne = logic.ne
    try_ne = twin(ne)
    lt = logic.lt
    try_lt = twin(lt)
    le = logic.le
    try_le = twin(le)
    gt = logic.gt
    try_gt = twin(gt)
    ge = logic.ge
    try_ge = twin(ge)
    logical_and = logic.logical_and
    try_logical_and = twin(logical_and)
    logical_or = logic.logical_or
    try_logical_or = twin(logical_or)
    logical_xor = logic.logical_xor
    try_logical_xor = twin(logical_xor)
    logical_not = logic.logical_not
    try_logical_not = twin(logical_not)
    isnan = logic.isnan
    try_isnan = twin(isnan)
    isfinite = logic.isfinite
    try_isfinite = twin(isfinite)
    where = logic.where_method
    try_where = twin(where)
    masked_fill = logic.masked_fill
    try_masked_fill = twin(masked_fill)
    relu = activations.relu
    try_relu = twin(relu)
    sigmoid = activations.sigmoid
    try_sigmoid = twin(sigmoid)
    fast_gelu = activations.fast_gelu
    try_fast_gelu = twin(fast_gelu)
    tanh = activations.tanh
    try_tanh = twin(tanh)
    exp = activations.exp
    try_exp = twin(exp)
    log = activations.log
    try_log = twin(log)
    sqrt = activations.sqrt
    try_sqrt = twin(sqrt)
    abs = activations.abs
    try_abs = twin(abs)
    sum = reductions.sum
    try_sum = twin(sum)
    mean = reductions.mean
    try_mean = twin(mean)
    max = reductions.max
    try_max = twin(max)
    min = reductions.min
    try_min = twin(min)
    var = reductions.var
    try_var = twin(var)
    std = reductions.std
    try_std = twin(std)
    logsumexp = reductions.logsumexp
    try_logsumexp = twin(logsumexp)
    argmax = reductions.argmax
    try_argmax = twin(argmax)
    argmin = reductions.argmin
    try_argmin = twin(argmin)
    any = reductions.any
    try_any = twin(any)
    all = reductions.all
    try_all = twin(all)
    softmax = rows.softmax
    try_softmax = twin(softmax)
    log_softmax = rows.log_softmax
    try_log_softmax = twin(log_softmax)
    cumsum = rows.cumsum
    try_cumsum = twin(cumsum)
    named = naming.named
    try_named = twin(named)
    rename = naming.rename
    try_rename = twin(rename)
    permute = views.permute
    try_permute = twin(permute)
    transpose = views.transpose
    try_transpose = twin(transpose)
    reshape = views.reshape
    try_reshape = twin(reshape)
    merge = views.merge
    try_merge = twin(merge)
    split = views.split
    try_split = twin(split)
    squeeze = views.squeeze
    try_squeeze = twin(squeeze)
    unsqueeze = views.unsqueeze
    try_unsqueeze = twin(unsqueeze)
    broadcast_to = views.broadcast_to
    try_broadcast_to = twin(broadcast_to)
    broadcast_like = views.broadcast_like
    try_broadcast_like = twin(broadcast_like)
    narrow = slicing.narrow
    try_narrow = twin(narrow)
    select = slicing.select
    try_select = twin(select)
    unbind = slicing.unbind
    try_unbind = twin(unbind)
    concat = joining.concat
    try_concat = twin(concat)
    pick = gathering.pick
    try_pick = twin(pick)
    gather = gathering.gather
    try_gather = twin(gather)
    take = gathering.take
    try_take = twin(take)
    matmul = products.matmul
    try_matmul = twin(matmul)
    astype = conversion.astype
    try_astype = twin(astype)
    to = conversion.to
    try_to = twin(to)
    trace = tracing.trace
    try_trace = twin(trace)
    detach = tracing.detach
    try_detach = twin(detach)
    backward = tracing.backward
    try_backward = twin(backward)
    numpy = arrays.numpy
    try_numpy = twin(numpy)
    item = arrays.item
    try_item = twin(item)
    tolist = arrays.tolist
    try_tolist = twin(tolist)
    __add__ = add
    __radd__ = _reflected(add)
    __sub__ = sub
    __rsub__ = _reflected(sub)
    __mul__ = mul
    __rmul__ = _reflected(mul)
    __truediv__ = div
    __rtruediv__ = _reflected(div)
    __floordiv__ = floor_divide
    __rfloordiv__ = _reflected(floor_divide)
    __mod__ = remainder
    __rmod__ = _reflected(remainder)
    __pow__ = pow
    __rpow__ = _reflected(pow)
    __matmul__ = matmul
    __rmatmul__ = _reflected(matmul)
    __xor__ = logical_xor
    __rxor__ = _reflected(logical_xor)
    __and__ = logical_and
    __rand__ = _reflected(logical_and)
    __or__ = logical_or
    __ror__ = _reflected(logical_or)
    __eq__ = eq
    __ne__ = ne
    __lt__ = lt
    __le__ = le
    __gt__ = gt
    __ge__ = ge
    __neg__ = neg
    __abs__ = abs
    __invert__ = logical_not
    __getitem__ = slicing.getitem
    mT = property(views.mT)


class DeviceMethods(Place, Generic[D]):
    tensor = arrays.tensor
    try_tensor = twin(tensor)
    zeros = creation.zeros
    try_zeros = twin(zeros)
    ones = creation.ones
    try_ones = twin(ones)
    full = creation.full
    try_full = twin(full)
    arange = creation.arange
    try_arange = twin(arange)
    uniform = creation.uniform
    try_uniform = twin(uniform)
    normal = creation.normal
    try_normal = twin(normal)
