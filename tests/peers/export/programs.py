"""Seeded random programs over tensors whose sizes vary.

A program is Python source, so that a failure can be read and run. Each line applies one op to
earlier tensors, with settings that may be worked out from their sizes.
"""

import math
import random
import re

import numpy as np

import shaped
from shaped import Dim
from tests.peers.export.serving import CPU


class Batch(Dim): ...


class Rows(Dim): ...


class Columns(Dim): ...


DIMS = Batch, Rows, Columns
THRESHOLDS = 5, 11, 20, 37, 90, 300

# In a template, X and Y are tensors, A and B axes of X, K a constant from 1 to 4, J one from -6 to
# 6, T a threshold, N a size, I an int that is worked out from sizes, and R such a float.
WHOLE = [
    *("N", "N - K", "N + K", "K - N", "N // (K + 1)", "(N + K) // (K + 1)", "-(-N // 4)", "N % 3"),
    *("-N % 8", "min(N, T)", "max(N - T, 0)", "N // T", "min(N, N)", "max(N, N)", "N * K"),
    *("int(N * 0.3)", "round(N / 4)", "math.isqrt(N)", "N * N % 5", "int(N == T)", "N + N"),
    *("(K if N > T else 0)", "(N + 7) // 8 * 8", "N.bit_length()", "abs(N - N)"),
    *("max(N // 4, 1)", "(N - T) // 2", "min(N + N, T)", "int(N * 0.7)", "min(N // K, T)"),
]
REAL = [
    *("1 / math.sqrt(N)", "N**-0.5", "1 / N", "N / K", "N / N", "float(N)", "math.log(N + 1)"),
    *("1 / max(N - 1, 1)", "min(N, T) / 8", "(0.5 if N > T else 1.0)", "1 / (N * N)", "N**0.5"),
    *("1 / (N + K)", "min(1, T / N)", "(N + K)**-0.5", "N / 2 - K"),
]
EXACT = [  # Of small multiples of a half, these give such multiples, so any runtime agrees exactly.
    *("X[A_ J:]", "X[A_ :J]", "X[A_ J:J:K]", "X[A_ J:J:-K]", "X[A_ ::K]", "X[A_ J]", "X[A_ :T]"),
    *("X[A_ I:]", "X[A_ :I]", "X[A_ I:I:K]", "X[A_ I::-K]", "X[A_ I]", "X[..., None]", "X[A_ T:]"),
    *("X.narrow(A, J, K)", "X.narrow(A, K - 1, I)", "X.flip(A)", "X.roll(J, A)", "X.roll(I, A)"),
    *("X.roll(J)", "X.transpose(A, B)", "X.merge(A, A + 1)", "X.reshape((-1,))", "X.unsqueeze(A)"),
    *("X.reshape((len(X), -1))", "X.split(A, into=(X.shape[A] // 2, 2))", "X.concat(Y, A)"),
    *("X.concat(X[A_ K:], A)", "shaped.stack([X, Y], axis=A)", "X + Y", "X - Y", "X.maximum(Y)"),
    *("X.sum(A, keepdims=True).broadcast_like(X)", "X.sum(A)", "X.max(A)", "X.min(A, B)"),
    *("X.sum()", "X.cumsum(A)", "X.cumsum(A, exclusive=True, reverse=True)", "X.tril(J)"),
    *("X.triu(I)", "X.pad((J, J), axis=A)", "X.pad((0, I), value=1, axis=A)", "X.relu()", "-X"),
    *("X.pad((K, K), MODE, axis=A)", "X.pad((J, J), MODE, axis=A)", "X.pad((0, I), MODE, axis=A)"),
    *("X.clamp(J, J)", "X + I", "X * J", "X.abs()", "X.mT @ X.sign()", "CPU.arange(I)"),
    *("CPU.full((I, K), J, X.dtype)", "X.take(A, CPU.arange(I) % X.shape[A])"),
    *("X.max_pool2d(POOL)", "X.min_pool2d(POOL)", "X.upscale2d(scale_factor=K)"),
    *("X.upscale2d(scale_factor=1.5)", "X.upscale2d(size=(N, N))", "X.upscale2d(size=(K, 7))"),
    *("X.conv2d(weight(X, 2, X.shape[-3], K, K), WINDOW)", "(X if N > T else -X)"),
    *("X.conv1d(weight(X, 2, X.shape[-2], K), stride=K, padding=K - 1)", "(-X if N == T else X)"),
    "X.conv_transpose2d(weight(X, X.shape[-3], 2, K, K), WINDOW, output_padding=K // 3)",
    *("(X.abs() if N % T == 0 else X)", "(X if N == N else -X)", "X.astype(shaped.f32)"),
    "(-X if N == 1 and N > T else X)",
    *(
        "shaped.cat([X, Y, X], A)",
        "X.repeat_interleave(K, A)",
        "X.chunk(K, A)[-1]",
        "X.ones_like()",
    ),
    *("X.sort(A)[0]", "CPU.eye(I)", "X.scatter_add(A, X.argsort(A), X)"),
    "X.scatter(A, X.argsort(A) // 2, X)",
]
STEPPED = [  # These jump, so their operands must be exact.
    *("X.argmax(A)", "X.argmin()", "X.topk(K, A)[1]", "X.topk(I, A, largest=False)[0]", "X > Y"),
    *(
        "X == J",
        "X.astype(DTYPE)",
        "X // K",
        "X % -K",
        "X // (Y.abs() + 1)",
        "X.round()",
        "X.floor()",
    ),
    *("X.where(X > Y, Y)", "(X > 0).any(A)", "(X > 0).all(A)", "X.masked_fill(X < J, K)"),
    *("X.argmax(A).one_hot(X.shape[A])", "X.pick(A, X.argmin(A))", "X.sign()"),
]
SMOOTH = [
    *("X * R", "X + R", "X / N", "X.leaky_relu(R)", "X.mean(A)", "X.mean()", "X.softmax(A)"),
    *("X.norm(A)", "X.normalize(A)", "CPU.linspace(0, R, I)", "X.clamp(-1, 1).sinh()"),
    *("X.var(A, correction=0)", "X.logsumexp(A)", "X.log_softmax(A)", "X.tanh()", "X.silu()"),
    *("X.avg_pool2d(POOL)", "X.avg_pool2d(POOL, count_include_pad=False)", "X.softplus()"),
    *(
        "X.upscale2d(scale_factor=2.5, mode='bilinear')",
        "X.upscale2d(size=(N, N), mode='bilinear')",
    ),
    "X.upscale2d(scale_factor=2, mode='bilinear', align_corners=True)",
    *("shaped.attention(X, X, X, causal=True)", "shaped.attention(X, Y, Y, causal=True)"),
    *("shaped.attention(X, X, X, mask=X[..., :1] > X[..., :1].mT)", "CPU.full((K,), R)"),
    *("shaped.einsum('...ij,...kj->...ik', X, X.tanh())", "X.avg_pool2d(X.shape[-2:])"),
]
MACROS = {
    "POOL": "(K, K), WINDOW, ceil_mode=FLAG",
    "WINDOW": "stride=(K, K), padding=(K // 2, (K // 2, K - 1)), dilation=(1, (K + 2) // 3)",
}


def weight(like, *shape):
    values = np.arange(math.prod(shape)).reshape(shape) % 3 - 1
    return CPU.tensor(values, like.dtype)


def inputs(batch, rows, columns, seed=0):
    generator = np.random.default_rng(seed)
    shapes = (Batch(batch), 2, Rows(rows), Columns(columns)), (Batch(batch), Rows(rows), 4)
    return tuple(
        CPU.tensor(generator.integers(-6, 7, shape) / 2, shaped.f32).named(*shape)
        for shape in shapes
    )


class Program:
    """Lines are drawn at random, and kept if they run on the example."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.example = inputs(*(self.random.choice([1, 2, 3, 4, 6, 8, 9, 16]) for _ in DIMS))
        self._globals = {"math": math, "shaped": shaped, "CPU": CPU, "weight": weight}
        self._values = dict(zip(("t0", "t1"), self.example, strict=True))
        self._exact, lines, length = {"t0", "t1"}, [], self.random.randint(1, 6)
        while len(lines) < length:
            lines += self._line()
        *earlier, last = list(self._values)[2:]
        results = [name for name in earlier if self.random.random() < 0.3]
        self.source = "\n    ".join(
            ["def program(t0, t1):", *lines, f"return {', '.join([*results, last])},"]
        )
        exec(self.source, self._globals)
        self.function = self._globals["program"]

    def _line(self):
        choose, names = self.random.choice, list(self._values)
        template = choose(EXACT + STEPPED + SMOOTH)
        x, y = choose([*names, *names[-1:] * 3]), choose(names)
        is_exact = {x, y if "Y" in template else x} <= self._exact
        if not is_exact and (template in STEPPED or ">" in template or "sign" in template):
            return []
        try:
            text = self._filled(template, x, y)
            value = eval(text, self._globals | self._values)
        except (shaped.ShapedError, ValueError, TypeError, IndexError, ZeroDivisionError):
            return []
        if value.size > 20_000 or (not value.size and self.random.random() < 0.7):
            return []
        name = f"t{len(names)}"
        self._values[name] = value
        if is_exact and template not in SMOOTH:
            self._exact.add(name)
        return [f"{name} = {text}"]

    def _filled(self, template, x, y):
        choose, between = self.random.choice, self.random.randint
        rank = max(self._values[x].ndim, 1)
        axis = self.random.randrange(rank)

        def size():
            name = choose([name for name, value in self._values.items() if value.ndim])
            return f"{name}.shape[{self.random.randrange(self._values[name].ndim)}]"

        words = {
            "X": lambda: x,
            "Y": lambda: y,
            "A": lambda: axis,
            "A_": lambda: ":, " * axis,
            "B": lambda: between(-rank, -1),
            "K": lambda: between(1, 4),
            "N": size,
            "J": lambda: between(-6, 6),
            "T": lambda: choose(THRESHOLDS),
            "I": lambda: f"({fill(choose(WHOLE))})",
            "R": lambda: f"({fill(choose(REAL))})",
            "FLAG": lambda: choose([False, True]),
            "MODE": lambda: repr(choose(["reflect", "replicate", "circular"])),
            "DTYPE": lambda: f"shaped.{choose(['i8', 'u8', 'i16', 'i32', 'i64', 'bool_'])}",
            **{word: lambda text=text: fill(text) for word, text in MACROS.items()},
        }

        def fill(text):
            return re.sub(r"\b[A-Z_]+\b", lambda m: str(words.get(m[0], m.group)()), text)

        return fill(template)
