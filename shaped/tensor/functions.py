"""The ops, as free functions."""

from shaped.result import twin
from shaped.tensor import arrays
from shaped.tensor.ops import (
    activations,
    arithmetic,
    conversion,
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
where = logic.where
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
stack = joining.stack
try_stack = twin(stack)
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

__all__ = [
    "abs",
    "add",
    "all",
    "any",
    "argmax",
    "argmin",
    "astype",
    "backward",
    "broadcast_like",
    "broadcast_to",
    "clamp",
    "concat",
    "cumsum",
    "detach",
    "div",
    "eq",
    "exp",
    "fast_gelu",
    "floor_divide",
    "gather",
    "ge",
    "gt",
    "isfinite",
    "isnan",
    "item",
    "le",
    "log",
    "log_softmax",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logsumexp",
    "lt",
    "masked_fill",
    "matmul",
    "max",
    "maximum",
    "mean",
    "merge",
    "min",
    "minimum",
    "mul",
    "named",
    "narrow",
    "ne",
    "neg",
    "numpy",
    "permute",
    "pick",
    "pow",
    "relu",
    "remainder",
    "rename",
    "reshape",
    "select",
    "sigmoid",
    "softmax",
    "split",
    "sqrt",
    "squeeze",
    "stack",
    "std",
    "sub",
    "sum",
    "take",
    "tanh",
    "to",
    "tolist",
    "trace",
    "transpose",
    "try_abs",
    "try_add",
    "try_all",
    "try_any",
    "try_argmax",
    "try_argmin",
    "try_astype",
    "try_backward",
    "try_broadcast_like",
    "try_broadcast_to",
    "try_clamp",
    "try_concat",
    "try_cumsum",
    "try_detach",
    "try_div",
    "try_eq",
    "try_exp",
    "try_fast_gelu",
    "try_floor_divide",
    "try_gather",
    "try_ge",
    "try_gt",
    "try_isfinite",
    "try_isnan",
    "try_item",
    "try_le",
    "try_log",
    "try_log_softmax",
    "try_logical_and",
    "try_logical_not",
    "try_logical_or",
    "try_logical_xor",
    "try_logsumexp",
    "try_lt",
    "try_masked_fill",
    "try_matmul",
    "try_max",
    "try_maximum",
    "try_mean",
    "try_merge",
    "try_min",
    "try_minimum",
    "try_mul",
    "try_named",
    "try_narrow",
    "try_ne",
    "try_neg",
    "try_numpy",
    "try_permute",
    "try_pick",
    "try_pow",
    "try_relu",
    "try_remainder",
    "try_rename",
    "try_reshape",
    "try_select",
    "try_sigmoid",
    "try_softmax",
    "try_split",
    "try_sqrt",
    "try_squeeze",
    "try_stack",
    "try_std",
    "try_sub",
    "try_sum",
    "try_take",
    "try_tanh",
    "try_to",
    "try_tolist",
    "try_trace",
    "try_transpose",
    "try_unbind",
    "try_unsqueeze",
    "try_var",
    "try_where",
    "unbind",
    "unsqueeze",
    "var",
    "where",
]
