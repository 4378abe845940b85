import os
import subprocess
import sys
from pathlib import Path

import pytest

# This launcher and transport open no socket.
LAUNCHER = Path(sys.executable).with_name("mpiexec.gforker")
SETTINGS = {"UCX_TLS": "self,sm", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


@pytest.fixture(scope="session")
def launch(pytestconfig):
    """Run a function of jobs.py on some ranks. With 0, run it with no launcher."""

    def run(ranks, job, *args, fails=False):
        command = [sys.executable, "-m", "tests.peers.distributed.jobs", job, *map(str, args)]
        with subprocess.Popen(
            [LAUNCHER, "-n", str(ranks), *command] if ranks else command,
            cwd=pytestconfig.rootpath,
            env=os.environ | SETTINGS,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            try:
                output, _ = process.communicate(timeout=300)
            finally:
                process.terminate()  # The launcher passes this on to any rank that is left.
        assert (process.returncode != 0) == fails, output
        return output

    return run
