"""Choosing a device by name, or by where some data already is."""

from typing import Any

from shaped.errors import DeviceUnavailable
from shaped.tensor.cpu import Cpu
from shaped.tensor.device import Device
from shaped.tensor.tensor import Tensor


def device(name: str = "auto", /) -> Device:
    """The device called `name`: "cpu", or "auto" for the best one that there is."""
    if name in ("auto", "cpu"):
        return Cpu()
    raise DeviceUnavailable(f'there is no device called {name!r}. Use "auto" or "cpu".')


def from_dlpack(data: Any, /) -> Tensor[tuple[int, ...]]:
    """A copy of another library's tensor."""
    if not hasattr(data, "__dlpack__"):
        raise TypeError(f"from_dlpack: {type(data).__name__} has no __dlpack__")
    return Cpu().tensor(data)
