"""Timing several libraries fairly: in one process, taking turns, at one thread count."""

import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

_THREADS = "BENCHMARK_THREADS"
_SETTLE = 0.03
"""Seconds for one library's threads to stop spinning before the next one's turn."""


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_count(counts: Sequence[int] | None = None) -> int:
    """Run this benchmark once for each count of threads: by default one, and then all.

    Call it first thing in `main`, before any library has started its threads. It returns only in
    the child processes, each of which is confined to that many cores. BENCHMARK_THREADS=n in the
    environment runs just that count.
    """
    if _THREADS in os.environ:
        threads = int(os.environ[_THREADS])
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
        return threads
    print(machine(), flush=True)
    for threads in dict.fromkeys(counts or (1, cores())):
        limits = dict.fromkeys((_THREADS, "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
        subprocess.run(
            sys.orig_argv, executable=sys.executable, env=os.environ | limits, check=True
        )
    raise SystemExit


def machine() -> str:
    """The processor, in words."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.split(":")[1].strip() for line in lines if line.startswith("model name")]
    model = names[0] if names else platform.machine()
    return f"{model}, {cores()} cores, Python {platform.python_version()}"


def race(
    contestants: Mapping[str, Callable[[], object]], *, rounds: int = 15, turn: float = 0.05
) -> dict[str, float]:
    """Seconds for one call of each: the median over `rounds` turns of about `turn` seconds.

    A call must have finished its work when it returns.
    """
    calls = {name: _calls_in(turn, function) for name, function in contestants.items()}
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, function in contestants.items():
            if cores() > 1:
                time.sleep(_SETTLE)
            _time(function, calls[name] // 8)
            times[name].append(_time(function, calls[name]) / calls[name])
    return {name: statistics.median(samples) for name, samples in times.items()}


def _calls_in(seconds: float, function: Callable[[], object]) -> int:
    function()
    calls = 1
    while (elapsed := _time(function, calls)) < seconds / 4:
        calls *= 4
    return max(1, round(calls * seconds / elapsed))


def _time(function: Callable[[], object], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return time.perf_counter() - start


def duration(seconds: float) -> str:
    """A time to three digits, in the unit that suits it."""
    for unit, scale in (("s", 1), ("ms", 1e-3)):
        if seconds >= scale * 0.9995:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A Markdown table, a row at a time."""
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
