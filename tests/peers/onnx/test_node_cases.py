"""ONNX's own cases for each operator that we have. `skipped.txt` lists the rest of them, and why.

Where an operator has further outputs that ours does not, such as a dropout's mask, the leading
ones are compared.
"""

import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from shaped import Cpu
from tests.peers.onnx import adapters, spatial_adapters

ADAPTERS = adapters.ADAPTERS | spatial_adapters.ADAPTERS


class Attributes(dict):
    def __init__(self, node):
        values = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        super().__init__({k: v.decode() if isinstance(v, bytes) else v for k, v in values.items()})
        self.outputs = len(node.output)


@pytest.fixture(scope="module")
def cases():
    """Those that are one node, by its operator. The others spell one out in simpler ones."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        every = load_model_tests(kind="node")
    found = defaultdict(list)
    for case in every:
        if len(case.model.graph.node) == 1 and "_expanded" not in case.name:
            found[case.model.graph.node[0].op_type].append(case)
    return found


def listed_as_skipped(operator):
    rows = (
        line.split(": ", 2)
        for line in Path(__file__).with_name("skipped.txt").read_text().splitlines()
    )
    return {name: reason for op, name, reason in rows if op == operator}


def as_array(value):
    return (
        onnx.numpy_helper.to_array(value)
        if isinstance(value, onnx.TensorProto)
        else np.asarray(value)
    )


def run(case):
    (node,), graph = case.model.graph.node, case.model.graph
    for inputs, outputs in case.data_sets:
        arrays = dict(zip((x.name for x in graph.input), map(as_array, inputs), strict=True))
        adapters.require(all(x.ndim <= 6 for x in arrays.values()), "a rank over 6")
        tensors = {name: Cpu().tensor(x, adapters.dtype_of(x.dtype)) for name, x in arrays.items()}
        results = ADAPTERS[node.op_type](Attributes(node), *map(tensors.get, node.input))
        got = dict(
            zip(node.output, results if isinstance(results, tuple) else [results], strict=False)
        )
        pairs = [
            (got[y.name], as_array(x))
            for y, x in zip(graph.output, outputs, strict=True)
            if y.name in got
        ]
        assert pairs, case.name
        for result, expected in pairs:
            actual = result.numpy()
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), case.name
            if expected.dtype.kind in "biu":
                np.testing.assert_array_equal(actual, expected, case.name)
            else:
                # The expected values of half types are rounded at each step, and ours only once.
                rtol = max(
                    case.rtol, {"float16": 2**-9, "bfloat16": 2**-6}.get(expected.dtype.name, 0)
                )
                wide = actual.astype(np.float64), expected.astype(np.float64)
                np.testing.assert_allclose(*wide, rtol, case.atol, err_msg=case.name)


@pytest.mark.parametrize("operator", sorted(ADAPTERS))
def test_operator(operator, cases):
    skipped = {}
    for case in cases[operator]:
        try:
            run(case)
        except NotImplementedError as reason:
            skipped[case.name] = str(reason)
    assert skipped == listed_as_skipped(operator)
    assert len(skipped) < len(cases[operator])
