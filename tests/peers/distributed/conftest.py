import pytest

from tools.ranks import run


@pytest.fixture(scope="session")
def launch():
    """Run a function of jobs.py on some ranks. With 0, run it with no launcher."""

    def launched(ranks, job, *args, fails=False):
        done = run(ranks, ["-m", "tests.peers.distributed.jobs", job, *map(str, args)])
        assert (done.returncode != 0) == fails, done.stdout
        return done.stdout

    return launched
