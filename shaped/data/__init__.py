"""Feeding data to a model."""

from shaped.data.batching import Batches, batches

__all__ = ["Batches", "batches"]
