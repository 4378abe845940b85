available: bool

NCCL_SUM: int
NCCL_UINT8: int
NCCL_INT64: int
NCCL_FLOAT32: int
NCCL_FLOAT64: int

class NcclError(RuntimeError): ...

def get_unique_id() -> bytes: ...

class NcclCommunicator:
    def __init__(self, ndev: int, commId: bytes, rank: int) -> None: ...
    def allReduce(
        self, sendbuf: int, recvbuf: int, count: int, datatype: int, op: int, stream: int
    ) -> None: ...
    def broadcast(
        self, sendbuff: int, recvbuff: int, count: int, datatype: int, root: int, stream: int
    ) -> None: ...
    def allGather(
        self, sendbuf: int, recvbuf: int, count: int, datatype: int, stream: int
    ) -> None: ...
