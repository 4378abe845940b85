"""A stand-in for `cupy.cuda.nccl`, which does by MPI what NCCL is documented to do.

Its "device" addresses are the host's. The constants and signatures are those of CuPy 14.
"""

import ctypes

import numpy as np
from mpi4py import MPI

available = True
NCCL_SUM = 0
NCCL_UINT8, NCCL_INT64, NCCL_FLOAT32, NCCL_FLOAT64 = 1, 4, 7, 8
STREAM = 42

_TYPES = {NCCL_UINT8: "u1", NCCL_INT64: "i8", NCCL_FLOAT32: "f4", NCCL_FLOAT64: "f8"}
_world = MPI.COMM_WORLD
calls = set()


class NcclError(RuntimeError): ...


def get_unique_id():
    return f"made by {_world.rank}".encode()


def _array(address, count, datatype):
    dtype = np.dtype(_TYPES[datatype])
    return np.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(address), dtype)


def _note(name, *alike, stream):
    assert stream == STREAM
    assert len(set(_world.allgather((name, *alike)))) == 1
    calls.add(name)


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        assert (ndev, commId, rank) == (_world.size, b"made by 0", _world.rank)

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        assert op == NCCL_SUM
        _note("allReduce", count, datatype, stream=stream)
        _world.Allreduce(_array(sendbuf, count, datatype).copy(), _array(recvbuf, count, datatype))

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        _note("broadcast", count, datatype, root, stream=stream)
        _array(recvbuff, count, datatype)[:] = _world.bcast(_array(sendbuff, count, datatype), root)

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        _note("allGather", count, datatype, stream=stream)
        everyone = _array(recvbuf, count * _world.size, datatype)
        _world.Allgather(_array(sendbuf, count, datatype), everyone)
