"""Start a job of MPI ranks on this machine, with the `mpich` wheel's launcher.

MPICH names a job's shared memory after the launcher's process id, and only `MPI_Finalize` removes
it. A job that is killed leaves it behind, and a later job that gets the same id takes the stale
messages in it for its own. So the memory is removed before a job starts, and after it ends.
"""

import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

# This launcher and transport open no socket.
LAUNCHER = Path(sys.executable).with_name("mpiexec.gforker")
SETTINGS = {"UCX_TLS": "self,sm", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
ROOT = Path(__file__).parents[1]


def run(
    ranks: int, arguments: Sequence[str], settings: Mapping[str, str] = {}, timeout: float = 300
) -> subprocess.CompletedProcess[str]:
    """Run Python with these arguments on each rank. With 0 ranks, run it with no launcher."""
    with waiting(ranks, arguments, settings) as job:
        return finish(job, timeout)


@contextmanager
def waiting(
    ranks: int, arguments: Sequence[str], settings: Mapping[str, str] = {}
) -> Iterator[subprocess.Popen[str]]:
    """A job that has its process id, and waits for `finish` to start it."""
    launcher = [str(LAUNCHER), "-n", str(ranks)] if ranks else []
    job = subprocess.Popen(
        ["sh", "-c", 'read _ && exec "$@"', "sh", *launcher, sys.executable, *arguments],
        cwd=ROOT,
        env={**os.environ, **SETTINGS, **settings},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        with job:
            try:
                yield job
            finally:
                job.terminate()  # The launcher passes this on to any rank that is left.
    finally:
        shared_memory(job.pid).unlink(missing_ok=True)


def finish(job: subprocess.Popen[str], timeout: float = 300) -> subprocess.CompletedProcess[str]:
    """Start a waiting job, and give its status and all that it printed."""
    shared_memory(job.pid).unlink(missing_ok=True)
    output, _ = job.communicate("\n", timeout)
    return subprocess.CompletedProcess(job.args, job.returncode, output)


def shared_memory(launcher: int) -> Path:
    """The file of the job whose launcher has this id: an FNV-1a hash of the job's PMI name."""
    digest = 0x811C9DC5
    for byte in f"kvs_{launcher}_0".encode():
        digest = (digest ^ byte) * 0x01000193 % 2**32
    return Path(f"/dev/shm/mpich_shm_{digest:x}_0")
