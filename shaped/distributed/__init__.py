"""Data-parallel training across processes and machines, on MPI and NCCL."""

from shaped.distributed.calls import GroupError
from shaped.distributed.collectives import Rank
from shaped.distributed.group import Group
from shaped.distributed.launch import init

__all__ = ["Group", "GroupError", "Rank", "init"]
