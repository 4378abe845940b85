"""The real NVRTC, on what the harness has launched."""

import cupy
import pytest

from shaped.backends.cuda import compiler

ARCHITECTURES = (80, 90)


def compile_all(sources, *options, architectures=ARCHITECTURES):
    """One image for each architecture."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "nvrtc", cupy.cuda.nvrtc)
        return [compiler.Compiler(x).compile("".join(sources), *options) for x in architectures]
