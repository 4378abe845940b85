"""The reference backend: every primitive in plain NumPy, written to be read."""

from shaped.backends.numpy.backend import NumpyBackend

__all__ = ["NumpyBackend"]
