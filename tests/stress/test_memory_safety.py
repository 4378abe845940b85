"""Native kernels under guards. SHAPED_TEST_DEPTH=full runs hundreds of programs, not a dozen."""

import os
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from shaped import f32
from shaped.backends import Program
from shaped.ir.layout import Layout
from shaped.ir.primitives import SCRATCH, Ref, Step, copy
from tests.stress.families import FAMILIES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="maps memory as Linux does")
if sys.platform == "linux":
    from tests.stress.guards import Guarded

FULL = os.environ.get("SHAPED_TEST_DEPTH") == "full"


def python(*args, **environment):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize("disabled", ["", "avx512", "avx,fma,f16c"][: 3 if FULL else 1])
def test_random_programs(disabled):
    stop = len(FAMILIES) * (40 if FULL else 1)
    done = python("-m", "tests.stress.random_programs", 0, stop, SHAPED_CPU_DISABLE=disabled)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr


def faulty_map(side, apart, change):
    """Make 19 ones, by a kernel that is built for what `change` makes of each layout."""
    dev = Guarded(1, side, apart)
    launch = dev.backend.launch

    def wrong(work):
        inputs, outputs = (tuple(map(change, x)) for x in (work.inputs, work.outputs))
        return launch(replace(work, sizes=outputs[0].sizes, inputs=inputs, outputs=outputs))

    dev.backend.launch = wrong
    result = (-dev.tensor(np.full(19, -1, np.float32))).numpy()
    dev.synchronize()
    return result


@pytest.mark.parametrize(
    ("side", "change"), [("end", "sizes=(20,)"), ("start", "strides=(-1,)")], ids=["end", "start"]
)
def test_a_step_outside_a_buffer_meets_a_guard_page(side, change):
    script = (
        "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
        "from tests.stress.test_memory_safety import faulty_map;"
        f"faulty_map({side!r}, True, lambda x: x._replace({change}))"
    )
    assert python("-c", script).returncode == -signal.SIGSEGV


@pytest.mark.parametrize("apart", [False, True])
def test_a_write_on_the_open_side_spoils_a_canary(apart):
    with pytest.raises(AssertionError, match="wrote beside"):
        faulty_map("start", apart, lambda x: x._replace(sizes=(20,), strides=(1,)))


@pytest.mark.parametrize("apart", [False, True])
def test_what_was_never_written_is_poison(apart):
    result = faulty_map("end", apart, lambda x: x._replace(sizes=(18,)))
    np.testing.assert_equal(result, [1] * 18 + [np.nan])


@pytest.mark.parametrize(
    ("offset", "error"), [(8, "an output overlaps an operand"), (68, "size of buffer")]
)
def test_a_wrong_place_in_scratch_memory_is_seen(offset, error):
    row = Layout.dense(f32, (16,))
    program = Program((Step(copy(row, row), (Ref(SCRATCH), Ref(SCRATCH, offset))),), 128)
    with pytest.raises((AssertionError, ValueError, TypeError), match=f"{error}|too small"):
        Guarded().backend.compile(program)([], [])


def test_a_thread_with_a_small_stack():
    """The workers that it starts have small stacks too."""
    script = """
import threading, shaped
def work():
    dev = shaped.Cpu(threads=2)
    x, weight = dev.ones((2, 3, 30, 30)), dev.ones((16, 3, 3, 3))
    rows = x.trace().conv2d(weight.trace()).reshape((32, -1))
    print((rows @ rows.mT).mean().backward()[weight].mean().item())
threading.stack_size(128 << 10)
threading.Thread(target=work).start()
"""
    done = python("-c", script)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout) == pytest.approx(2 * 27 * 28 * 28 / 16)


def test_a_product_of_empty_batches_describes_no_matrix_beyond_its_buffer():
    dev = Guarded(1, "end", True)
    assert (dev.ones((0, 3, 16)) @ dev.ones((0, 16, 49))).numpy().shape == (0, 3, 49)
    dev.synchronize()
