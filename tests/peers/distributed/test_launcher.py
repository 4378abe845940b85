"""Jobs that are killed on purpose must not harm the jobs after them."""

from tools import ranks

KILLED = """
import os, signal
from mpi4py import MPI
print(open("/proc/self/maps").read(), flush=True)
MPI.COMM_WORLD.Barrier()
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_job_leaves_no_shared_memory():
    with ranks.waiting(2, ["-c", KILLED]) as job:
        memory = ranks.shared_memory(job.pid)
        assert str(memory) in ranks.finish(job).stdout
    assert not memory.exists()


def test_a_job_ignores_the_memory_of_an_earlier_one_with_its_id():
    program = "from mpi4py import MPI; print('sum', MPI.COMM_WORLD.allreduce(21))"
    with ranks.waiting(2, ["-c", program]) as job:
        ranks.shared_memory(job.pid).write_bytes(b"\xff" * (4 << 20))
        done = ranks.finish(job, timeout=60)
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("42") == 2
