"""From an op to ONNX nodes: by a user's converter, by ONNX's own op, or by the op's formula."""

from collections.abc import Callable
from typing import TypeVar

from shaped.errors import ExportError
from shaped.export.call import Call, Converter
from shaped.export.converters import activations, formulas, indexing, products, rows, spatial, views
from shaped.export.graph import Graph, name_of
from shaped.tensor.custom import PointwiseOp

C = TypeVar("C", bound=Converter)

NATIVE: dict[str, Converter] = {
    name: converter
    for family in (activations, indexing, products, rows, spatial, views)
    for name, converter in family.CONVERTERS.items()
}

_registered: dict[object, Converter] = {}


def register(op: PointwiseOp | str, /) -> Callable[[C], C]:
    """Have both exports convert an op of your own, or the op of that name, with a function.

    It is given the `Graph` and the `Call`, and returns its last node, or None for the default:

        @export.register(cube)
        def convert(graph: export.Graph, call: export.Call) -> str:
            return graph.node("Pow", call.inputs[0], graph.constant(3, call.dtype))
    """
    if not isinstance(op, PointwiseOp | str):
        raise TypeError(f'register: takes a pointwise op or a name such as "relu", not {op!r}')

    def add(converter: C) -> C:
        _registered[op._op if isinstance(op, PointwiseOp) else op] = converter
        return converter

    return add


def convert(graph: Graph, call: Call) -> list[str]:
    """Add the nodes of one op, and give the names of its results."""
    native = NATIVE.get(call.name) if _is_built_in(call) else None
    choices = _registered.get(call.formula), _registered.get(call.name), native, formulas.lower
    for converter in choices:
        results = None if converter is None else converter(graph, call)
        if results is not None:
            names = [name_of(y) for y in (results if isinstance(results, list) else [results])]
            if len(names) != len(call.dtypes):
                raise ExportError(
                    f"its converter gave {len(names)} results, not {len(call.dtypes)}"
                )
            return names
    raise ExportError(f"it has no converter. Add one with export.register({call.name!r}).")


def _is_built_in(call: Call) -> bool:
    """A user's formula may have the name of one of ours, and be another function."""
    module = getattr(call.formula.formula.body, "__module__", None) if call.formula else "shaped"
    return str(module).partition(".")[0] in ("shaped", "_operator")
