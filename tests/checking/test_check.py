"""`x.check(...)`."""

import pytest

from shaped import (
    ShapeError,
)
from tests.checking.operands import Batch, Hidden, Seq, t


class TestCheck:
    x = t(Batch(2), 5, Hidden(3))

    @pytest.mark.parametrize(
        "dims",
        [(Batch, Seq, Hidden(3)), (2, Seq(5), int), (..., Hidden), (Batch, ...), (2, 5, ..., 3)],
    )
    def test_it_returns_the_tensor_itself(self, dims):
        assert self.x.check(*dims) is self.x

    @pytest.mark.parametrize(
        ("dims", "wording"),
        [
            ((Batch, 5, Hidden(4)), "is (Batch=2, 5, Hidden=3), not (Batch, 5, Hidden=4)"),
            ((Batch, 5, Seq(3)), "not (Batch, 5, Seq=3)"),
            ((..., Batch), "not (..., Batch)"),
            ((Batch, Hidden), "its rank is 3, and must be 2"),
            ((..., 5, ...), "at most one ..."),
            (((2, 5, 3),), "a size must be an int, not (2, 5, 3)"),
            (([2, 5, 3],), "a size must be an int"),
        ],
    )
    def test_it_says_what_differs(self, dims, wording):
        self.x.check(Batch, 5, Hidden(3))
        with pytest.raises(ShapeError) as caught:
            self.x.check(*dims)
        assert wording in str(caught.value)
