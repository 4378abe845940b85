"""Checkpoints of a whole training run, from which it resumes bit for bit."""

from shaped.checkpoint.runs import restore, save, try_restore

__all__ = ["restore", "save", "try_restore"]
