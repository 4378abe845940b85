"""From CUDA C++ to a GPU's machine code, by NVRTC, with a cache on disk.

CuPy's `RawKernel` would do both, but it always flushes subnormal numbers to zero, and the CPU
does not.
"""

import contextlib
import functools
import hashlib
import os
import tempfile
from importlib import resources
from pathlib import Path

from cupy.cuda import nvrtc

from shaped.backends.cuda import INSTALL
from shaped.errors import DeviceUnavailable, KernelError

OPTIONS = ("--std=c++17", "--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")
"""Arithmetic is rounded as IEEE 754 says, and only an explicit `muladd` is fused."""

_DIGEST_BYTES = 32


@functools.cache
def headers() -> dict[bytes, bytes]:
    """The text of each file that a kernel includes. None comes from the CUDA toolkit."""
    folder = resources.files("shaped.backends.cuda.kernels")
    return {name.encode(): (folder / name).read_bytes() for name in ("prelude.cuh", "hardware.cuh")}


def cache_folder() -> Path:
    """Where compiled kernels are kept. It can be deleted at any time."""
    if chosen := os.environ.get("SHAPED_CACHE_DIR"):
        return Path(chosen, "cuda")
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "shaped/cuda")


class Compiler:
    """Compiles for one compute capability, such as 90. It needs no GPU and no driver."""

    def __init__(self, capability: int) -> None:
        try:
            version, known = nvrtc.getVersion(), nvrtc.getSupportedArchs()
        except (RuntimeError, OSError) as error:
            raise DeviceUnavailable(f"Cuda needs NVRTC. {INSTALL} ({error})") from None
        if capability < min(known):
            raise DeviceUnavailable(
                f"the GPU has compute capability {capability / 10}, and NVRTC {version[0]} needs "
                f'{min(known) / 10}. For an older GPU, install shaped with the extra ".[cuda12]".'
            )
        # For a GPU that is newer than NVRTC, the driver finishes the compilation.
        self._is_native = capability in known
        nearest = max(arch for arch in known if arch <= capability)
        self._options = (*OPTIONS, f"-arch={'sm' if self._is_native else 'compute'}_{nearest}")
        self._settings = repr((version, self._options, headers()))

    def image(self, source: str) -> bytes:
        """What `Gpu.load` takes. A cache that is damaged or cannot be written costs only time."""
        path = cache_folder() / hashlib.sha256((self._settings + source).encode()).hexdigest()
        with contextlib.suppress(OSError):
            stored = path.read_bytes()
            if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
                return stored[_DIGEST_BYTES:]
        image = self.compile(source)
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
                partial.write(hashlib.sha256(image).digest() + image)
            os.replace(partial.name, path)
        return image

    def compile(self, source: str, *options: str) -> bytes:
        """`image`, without the cache."""
        files = headers()
        program = nvrtc.createProgram(source, "kernel.cu", [*files.values()], [*files])
        try:
            nvrtc.compileProgram(program, (*self._options, *options))
            return nvrtc.getCUBIN(program) if self._is_native else nvrtc.getPTX(program)
        except nvrtc.NVRTCError as error:
            log = nvrtc.getProgramLog(program)
            raise KernelError(f"NVRTC could not build a kernel: {error}\n{log}") from None
        finally:
            nvrtc.destroyProgram(program)
