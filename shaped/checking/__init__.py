"""Checking a function's annotations each time it is called."""

from shaped.checking.decorator import checked

__all__ = ["checked"]
