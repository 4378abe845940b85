import jax.numpy as jnp
import pytest
import torch

import shaped
from shaped import Cpu, DtypeError, dtypes

DTYPES = {dtype: getattr(torch, dtype.type.__name__) for dtype in dtypes.ALL}


@pytest.mark.parametrize("dtype", DTYPES)
def test_pytorch_both_ways(dtype):
    whole = torch.arange(24).reshape(4, 6).to(DTYPES[dtype])
    for theirs in whole, whole.T[::2], whole[1, 2], whole[:0], whole[0].expand(2, 6):
        for ours in shaped.from_dlpack(theirs), Cpu().tensor(theirs):
            assert (ours.dtype, ours.shape) == (dtype, theirs.shape)
            assert ours.tolist() == theirs.tolist()
        back = torch.from_dlpack(ours)
        assert back.dtype == theirs.dtype and torch.equal(back, theirs)


def test_neither_side_sees_the_others_writes():
    theirs = torch.ones(3)
    ours = shaped.from_dlpack(theirs)
    theirs += 1
    torch.from_dlpack(ours).add_(1)
    assert ours.tolist() == [1, 1, 1]


def test_a_reversed_view_is_exported_as_a_copy():
    assert torch.from_dlpack(Cpu().arange(3)[::-1]).tolist() == [2, 1, 0]


def test_sharing_when_asked():
    ours = Cpu().ones((3,))
    assert torch.from_dlpack(ours, copy=False).data_ptr() == ours.numpy(copy=False).ctypes.data


def test_a_reversed_view_cannot_be_shared():
    with pytest.raises(BufferError, match="negative strides"):
        torch.from_dlpack(Cpu().arange(3)[::-1], copy=False)


def test_a_pytorch_parameter_must_be_detached():
    with pytest.raises(BufferError, match="detach"):
        Cpu().tensor(torch.nn.Parameter(torch.ones(2)))


def test_a_dtype_that_we_lack():
    with pytest.raises(DtypeError, match="complex64"):
        shaped.from_dlpack(torch.ones(2, dtype=torch.complex64))


@pytest.mark.parametrize("dtype", [shaped.f32, shaped.bf16, shaped.i32, shaped.bool_])
def test_jax_both_ways(dtype):
    theirs = jnp.arange(6).reshape(2, 3).astype(dtype.type)
    ours = shaped.from_dlpack(theirs)
    assert ours.dtype is dtype
    assert jnp.from_dlpack(ours.mT).tolist() == theirs.T.tolist()
