import pytest

from shaped import Cuda
from tests.peers.cuda import harness
from tests.peers.cuda.table import running


@pytest.mark.skipif(not harness.ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("position", range(len(running.CASES)), ids=map(repr, running.CASES))
def test_case(position):
    running.check(Cuda, position)
