"""What each run-time checker adds to a call that takes two tensors and returns one."""

from collections.abc import Callable
from typing import Any

from beartype import beartype
from jaxtyping import Float, jaxtyped

import shaped
from benchmarks import harness
from shaped import Dim, Tensor, f32


class Batch(Dim): ...


class Hidden(Dim): ...


def annotated(hint: Any) -> Callable[[Any, Any], Any]:
    def first(x: hint, y: hint) -> hint:
        return x

    return first


def main() -> None:
    harness.thread_count([1])
    x, y = (shaped.Cpu().zeros((Batch(32), Hidden(128))) for _ in range(2))
    ours, theirs = Tensor[tuple[Batch, Hidden], f32], Float[Tensor, "batch hidden"]
    functions = {
        "none": annotated(ours),
        "`checked`, `Tensor[...]`": shaped.checked(annotated(ours)),
        "`beartype`, `Tensor[...]`": beartype(annotated(ours)),
        "`checked`, `Float[...]`": shaped.checked(annotated(theirs)),
        "`jaxtyped` and `beartype`, `Float[...]`": jaxtyped(typechecker=beartype)(
            annotated(theirs)
        ),
    }
    times = harness.race({name: lambda f=f: f(x, y) for name, f in functions.items()})
    bare = times.pop("none")
    rows = [(name, harness.duration(time - bare)) for name, time in times.items()]
    harness.print_table(("Checker and notation", "Added to a call"), rows)


if __name__ == "__main__":
    main()
