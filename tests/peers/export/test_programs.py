"""Random programs: each is right at sizes that it was not exported at, or is refused by name."""

import os
import re

import numpy as np
import pytest

from shaped import ExportError, ShapedError
from tests.peers.export.programs import DIMS, THRESHOLDS, Program, inputs
from tests.peers.export.serving import served

COUNT = 1000 if os.getenv("SHAPED_TEST_DEPTH") == "full" else 12


def sizes_to_try(program):
    """Small ones, and each dim in turn at and past every threshold that the source has."""
    between = program.random.randint
    yield from ((between(1, 4), between(1, 24), between(1, 24)) for _ in range(6))
    for threshold in (n for n in THRESHOLDS if str(n) in program.source):
        for axis in range(len(DIMS)):
            for size in threshold, 2 * threshold + between(0, 9):
                yield tuple(size if i == axis else between(1, 5) for i in range(len(DIMS)))


def compared(program, folder):
    """At how many sizes the file agreed with the program. None if it was refused."""
    try:
        file = served(folder, program.function, program.example, dynamic=DIMS)
    except ExportError as error:
        assert re.search("Batch|Rows|Columns|Use (pad|astype)", str(error)), error
        return None
    count = 0
    for sizes in sizes_to_try(program):
        tensors = inputs(*sizes, seed=count)
        try:
            expected = [y.numpy() for y in program.function(*tensors)]
        except (ShapedError, ValueError, ZeroDivisionError):
            continue
        for found, wanted in zip(file(*tensors), expected, strict=True):
            scale = np.abs(wanted[np.isfinite(wanted)].astype(float)).max(initial=1)
            np.testing.assert_allclose(
                found, wanted, 1e-4, 1e-4 * scale, err_msg=f"at {sizes}", strict=True
            )
        count += 1
    return count


def test_random_programs(tmp_path):
    counts = []
    for seed in range(COUNT):
        program = Program(seed)
        try:
            counts.append(compared(program, tmp_path))
        except Exception:
            pytest.fail(f"seed {seed}:\n{program.source}")
    assert sum(map(bool, counts)) > COUNT / 2
