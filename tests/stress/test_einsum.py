"""Random equations, sound and damaged, against `numpy.einsum`.

SHAPED_TEST_DEPTH=full runs a hundred times as many.
"""

import collections
import os
import random

import numpy as np
import pytest

from shaped import Cpu, One, ShapeError, einsum, f16

CASES = 20_000 if os.environ.get("SHAPED_TEST_DEPTH") == "full" else 200
CPU = Cpu(native=False)


def problem(rng):
    """An equation, and the shapes of its operands."""
    sizes = {x: rng.choice([0, *[1, 2, 2, 3] * 4]) for x in "abcZYxyz"[: rng.randint(2, 8)]}
    dotted = [rng.choice([1, 2, 3]) for _ in range(rng.randrange(3))]
    terms, shapes = [], []
    for _ in range(rng.choice([1, 1, 2, 2, 2, 3, 3, 4, 6])):
        letters = rng.choices(list(sizes), k=rng.randrange(5))
        stretch = rng.random() < 0.2
        shape = [One() if stretch and rng.random() < 0.5 else sizes[x] for x in letters]
        if rng.random() < 0.3:
            place = rng.randint(0, len(letters))
            letters.insert(place, "...")
            shape[place:place] = dotted[rng.randint(0, len(dotted)) :]
        terms.append("".join(letters))
        shapes.append(shape)
    text = rng.choice([",", ", "]).join(terms)
    if rng.random() < 0.7:
        used = sorted(set(filter(str.isalpha, text)))
        result = rng.sample(used, rng.randint(0, min(len(used), 4)))
        result.insert(rng.randint(0, len(result)), "..." * ("..." in text))
        text += rng.choice(["->", " -> "]) + "".join(result)
    return text, shapes


def damaged(rng, text):
    start = rng.randint(0, len(text))
    piece = rng.choice([*"abZ,.->1é_ ", "", "...", "->", ".."])
    return text[:start] + piece + text[start + rng.randrange(2) :]


def oracle(text, arrays):
    """NumPy's result, or None. As in PyTorch, a `...` that the result leaves out is summed."""
    try:
        return np.einsum(text, *arrays)
    except ValueError as error:
        if "no '...' ellipsis provided" not in str(error) or "output" not in str(error):
            return None
    whole = oracle(text + "...", arrays)
    kept = sum(map(str.isalpha, text.partition("->")[2]))
    return None if whole is None else whole.sum(tuple(range(kept, whole.ndim)))


def test_against_numpy():
    outcomes = collections.Counter()
    for seed in range(CASES):
        rng, numbers = random.Random(seed), np.random.default_rng(seed)
        text, shapes = problem(rng)
        sound = rng.random() < 0.6
        text = text if sound else damaged(rng, text)
        arrays = [numbers.integers(-3, 4, shape).astype(np.float64) for shape in shapes]
        expected = oracle(text, arrays)
        tensors = [CPU.tensor(x).named(*shape) for x, shape in zip(arrays, shapes, strict=True)]
        try:
            found = einsum(text, *tensors).numpy()
        except ShapeError as error:
            outcomes["refused"] += 1
            unnamed_one = not sound and " is both " in str(error)  # Which only NumPy stretches.
            assert expected is None or expected.ndim > 6 or unnamed_one, (text, shapes, error)
        else:
            outcomes["computed"] += 1
            assert expected is not None, (text, shapes)
            assert np.array_equal(found, expected), (text, shapes)
    assert min(outcomes["refused"], outcomes["computed"]) > CASES / 10


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("abcdef,abcghi,defghi->", [(2,) * 6] * 3),
        ("abcdef,defghi,ghijkl,jklabc->", [(2,) * 6] * 4),
        ("abcd,aefg,behi,cfhj,dgij->", [(2,) * 4] * 5),
        ("abcd,efgh,abcdxy,efghxy->", [(1,) * 4] * 2 + [(1, 1, 1, 1, 3, 3)] * 2),
    ],
)
def test_pairs_are_chosen_to_keep_within_the_rank_limit(text, shapes):
    arrays = [np.random.default_rng(i).integers(-3, 4, x) * 1.0 for i, x in enumerate(shapes)]
    assert einsum(text, *map(CPU.tensor, arrays)).item() == np.einsum(text, *arrays)


def test_no_pair_keeps_within_the_rank_limit():
    with pytest.raises(ShapeError, match="einsum: the product of two operands has rank 8"):
        einsum("abcde,afghi,bfjkl,cgjmn,dhkmo,eilno->", *[CPU.ones((2,) * 5)] * 6)


def test_half_products_are_not_rounded():
    a, b = CPU.tensor([300, 300, 1], f16), CPU.tensor([300, -300, 1], f16)
    assert einsum("i,i->", a, b).item() == 1


def test_a_long_equation():
    with pytest.raises(ShapeError, match="is not letters"):
        einsum("a" * 1_000_000 + "!", CPU.ones((2,)))
    assert einsum(",".join("i" * 30) + "->i", *[CPU.tensor([1.0, 2])] * 30).tolist() == [1, 2**30]
