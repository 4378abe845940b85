"""Forking, spawning, real signals, and the interpreter's exit."""

import contextlib
import os
import random
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.stress.trainer import FULL

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


@contextlib.contextmanager
def child(*arguments):
    """A program of `children.py`, which must end well and say nothing on its standard error."""
    command = [sys.executable, "-X", "faulthandler", "-W", "ignore::DeprecationWarning"]
    command += ["-m", "tests.stress.children", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as process:
        try:
            yield process
            _, errors = process.communicate(timeout=900 if FULL else 240)
        finally:
            process.kill()
    assert (process.returncode, errors.decode()) == (0, "")


def test_a_fork_while_other_threads_compute_plan_record_and_compile():
    with child("fork_while_busy"):
        pass


@pytest.mark.skipif(not FULL, reason="slow")
@pytest.mark.parametrize("delay", [0.002 * 1.5**n for n in range(16)])
def test_a_fork_while_other_threads_first_use_the_library(delay):
    with child("fork_during_first_use", delay):
        pass


@pytest.mark.parametrize("delay", [0.05 * n for n in range(20)] if FULL else [0.1])
def test_an_exit_with_threads_at_work_a_live_tape_and_a_step_in_atexit(delay):
    with child("exit_while_busy", delay):
        pass


def test_pools_are_sent_tensors_models_and_jitted_functions():
    with child("pools", "spawn", *["fork", "forkserver"] * FULL):
        pass


def test_real_interrupts_are_neither_lost_nor_harmful():
    count, delays = 1000 if FULL else 25, random.Random(0)
    with child("signalled", count) as process:
        for _ in range(2 * count):
            if not select.select([process.stdout], [], [], 120)[0] or not process.stdout.read(1):
                break
            time.sleep(delays.uniform(0, 0.002))
            process.send_signal(signal.SIGINT)
