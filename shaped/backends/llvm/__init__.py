"""The default CPU backend: vector kernels for the host's instruction set, built by llvmlite."""

from shaped.backends.llvm.backend import LlvmBackend

__all__ = ["LlvmBackend"]
