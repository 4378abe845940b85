import ast
import inspect

import pytest

import shaped
from examples import torch_device
from shaped import testing

DEVICE = torch_device.Torch()


@pytest.mark.parametrize("case", testing.cases(), ids=repr)
def test_case(case):
    testing.check(DEVICE, case, depth="samples")


def test_it_uses_only_public_names():
    for node in ast.walk(ast.parse(inspect.getsource(torch_device))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("shaped."):
            assert node.module == "shaped.backends"
            assert {alias.name for alias in node.names} <= set(shaped.backends.__all__)
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "backends":
            assert node.attr in shaped.backends.__all__


def test_it_does_not_mix_with_the_cpu():
    with pytest.raises(shaped.DeviceMismatch, match=r"Torch\(\) and Cpu\(\)"):
        DEVICE.ones((2,)) + shaped.Cpu().ones((2,))
