"""The CUDA backend: generated kernels and cuBLAS, on CuPy's bindings.

`backend.py` is the way in. This file imports nothing, since CuPy may not be there.
"""

INSTALL = (
    'Install shaped with the extra for the CUDA version that nvidia-smi shows: ".[cuda13]" or '
    '".[cuda12]".'
)
