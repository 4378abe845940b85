CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: int

class CUDADriverError(RuntimeError):
    status: int

def ctxGetCurrent() -> int: ...
def ctxSetCurrent(ctx: int) -> None: ...
def funcSetAttribute(f: int, attribute: int, value: int) -> None: ...
def launchKernel(
    f: int,
    grid_dim_x: int,
    grid_dim_y: int,
    grid_dim_z: int,
    block_dim_x: int,
    block_dim_y: int,
    block_dim_z: int,
    shared_mem_bytes: int,
    stream: int,
    kernel_params: int,
    extra: int,
) -> None: ...
