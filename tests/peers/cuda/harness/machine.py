"""A GPU made of the host: it compiles the backend's own sources with g++, and runs their grids.

Like a GPU it runs nothing until it is waited for. That also lets it compile many kernels at once.
"""

import ctypes
import itertools
import re
import shutil
import subprocess
import threading
from collections import deque
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_size_t, c_uint, c_void_p
from pathlib import Path

import numpy as np

from shaped.backends.cuda.compiler import headers

_HERE = Path(__file__).parent
_KERNEL_FLAGS = (
    "-O0", "-ffp-contract=off", "-fno-exceptions", "-fsanitize=kernel-address",
    "--param=asan-instrumentation-with-call-threshold=0", "--param=asan-stack=0",
    "--param=asan-globals=0",
)  # fmt: skip


class Kernel:
    """One source, and what CUDA would read from its machine code."""

    def __init__(self, source, symbol):
        self.source, self.symbol = source, symbol
        self.digest = symbol.rpartition("_")[2]
        """Kernels that differ only in their names have the same, and are compiled once."""
        self.argument_bytes = int(re.search(r"sizeof\(Arguments\) == (\d+)", source)[1])
        self.thread_limit = int(re.search(r"__launch_bounds__\((\d+)\)", source)[1])
        self.cooperates = "shape.teams" in source


class Machine:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.launched = {}
        """Every kernel that has been launched, by symbol."""
        self.history = []
        """The symbol of each launch."""
        self.waits = 0
        self.last_blocks = None
        """If set, only this many blocks at the end of each grid are run."""
        self._queue, self._entries = deque(), {}
        self._lock, self._is_dry, self._names = threading.RLock(), False, itertools.count()

        (self.folder / "prelude.cuh").write_bytes(headers()[b"prelude.cuh"])
        shutil.copy(_HERE / "hardware.cuh", self.folder)
        self._runtime = runtime = ctypes.PyDLL(self._build(_HERE / "runtime.cpp", "-O2"))
        runtime.allocate.argtypes, runtime.allocate.restype = [c_size_t], c_size_t
        runtime.release.argtypes = [c_size_t]
        runtime.is_allocated.argtypes, runtime.is_allocated.restype = [c_size_t, c_size_t], c_bool
        runtime.launch.argtypes = [c_void_p, c_char_p, c_uint, c_uint, c_uint, c_size_t, c_bool]
        runtime.launch.restype = c_char_p
        self.allocate = runtime.allocate

    @property
    def launches(self):
        return len(self.history)

    @property
    def latest(self):
        return self.launched[self.history[-1]]

    def sources_since(self, launch):
        kernels = map(self.launched.get, self.history[launch:])
        return [*{x.digest: x.source for x in kernels}.values()]

    def _build(self, source, *flags):
        built = str(self.folder / f"{next(self._names)}.so")
        command = ["g++", "-std=c++17", "-shared", "-fPIC", source, *flags, "-o", built]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr[:4000]
        return built

    def free(self, address):
        """As on a GPU, work that was queued before still finds the memory there."""
        self._queue.append(lambda: self._runtime.release(address))

    def bytes_at(self, address, size):
        """Device memory as an array."""
        assert self._runtime.is_allocated(address, size), "out of bounds on the device"
        return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)

    def queue(self, work):
        if not self._is_dry:
            self._queue.append(work)

    def grid(self, kernel, arguments, blocks, threads, shared):
        """The work of one launch."""
        self.launched.setdefault(kernel.symbol, kernel)
        self.history.append(kernel.symbol)
        first = 0 if self.last_blocks is None else max(blocks - self.last_blocks, 0)

        def run():
            if kernel.digest not in self._entries:
                self._compile()
            entry = self._entries[kernel.digest]
            problem = self._runtime.launch(
                entry, arguments, first, blocks, threads, shared, kernel.cooperates
            )
            assert not problem, f"{problem.decode()} of\n{kernel.source}"

        return run

    def wait(self):
        with self._lock:
            self.waits += 1
            try:
                while self._queue:
                    self._queue.popleft()()
            except BaseException:
                self._queue.clear()  # So that one test's failure is not also the next one's.
                raise

    @contextmanager
    def dry(self):
        """Launches inside are noted, so that one compilation takes them all, but never run."""
        self._is_dry = True
        try:
            yield
        finally:
            self._is_dry = False

    def _compile(self):
        distinct = {x.digest: x for x in list(self.launched.values())}
        new = [x for digest, x in distinct.items() if digest not in self._entries]
        source = self.folder / "kernels.cpp"
        source.write_text(
            "".join(
                f'{x.source}extern "C" void enter_{x.symbol}(const void* packed) {{\n'
                f"  {x.symbol}(*(const {x.symbol}_parts::Arguments*)packed);\n}}\n"
                for x in new
            )
        )
        library = ctypes.CDLL(self._build(source, *_KERNEL_FLAGS, self._runtime._name))
        self._entries |= {x.digest: library[f"enter_{x.symbol}"] for x in new}
