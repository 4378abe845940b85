"""Other libraries' containers give their values exactly, or an error that names the cause."""

import re

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from PIL import Image
from scipy import sparse

from shaped import Cpu, DtypeError, bf16, bool_, f32, f64, i32, i64, nn, u8

BIG = 2**62 + 1
COLUMNS = {"id": [BIG, 2], "weight": [1.0, 3.0], "seen": [True, False]}
ROWS = [[BIG, 1, 1], [2, 3, 0]]

GOOD = {
    "series": (pd.Series([1.5, 2], index=[5, 3]), None, f64, [1.5, 2]),
    "nullable": (pd.Series([BIG, 2], dtype="Int64"), None, i64, [BIG, 2]),
    "nullable bools": (pd.Series([True, False], dtype="boolean"), None, bool_, [True, False]),
    "categorical": (pd.Series([20, 10], dtype="category"), None, i64, [20, 10]),
    "arrow-backed": (pd.Series([1, 2], dtype="int32[pyarrow]"), None, i32, [1, 2]),
    "frame": (pd.DataFrame([[1.0, 2], [3, 4]], dtype="f4"), None, f32, [[1, 2], [3, 4]]),
    "mixed frame": (pd.DataFrame(COLUMNS), i64, i64, ROWS),
    "nullable frame": (pd.DataFrame(COLUMNS).convert_dtypes(), None, i64, ROWS),
    "frame with one name twice": (pd.DataFrame([[1, 2.5]], None, ["a", "a"]), f32, f32, [[1, 2.5]]),
    "frame without columns": (pd.DataFrame(index=[1, 2]), f32, f32, [[], []]),
    "arrow slice": (pa.array([None, True, False])[1:], None, bool_, [True, False]),
    "arrow chunks": (pa.chunked_array([[1], [2]]), None, i64, [1, 2]),
    "arrow table": (pa.table(COLUMNS), i64, i64, ROWS),
    "image": (Image.new("RGB", (2, 1), (1, 2, 3)), None, u8, [[[1, 2, 3]] * 2]),
    "one-bit image": (Image.new("1", (2, 1), 255), f32, f32, [[1, 1]]),
    "big-endian image": (Image.new("I;16B", (1, 1), 300), i32, i32, [[300]]),
    "list of bfloat16": ([torch.tensor([1.5]).bfloat16()] * 2, None, bf16, [[1.5], [1.5]]),
    "list of 0-d": ([torch.tensor(1.5), jnp.float32(2)], None, f32, [1.5, 2]),
    "uint16": (torch.tensor([65535]).to(torch.uint16), i32, i32, [65535]),
    "jax int4": (jnp.array([-3], jnp.int4), i32, i32, [-3]),
    **{
        name: (torch.tensor([-1.5, 40]).to(getattr(torch, name)), bf16, bf16, [-1.5, 40])
        for name in ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
    },
}


@pytest.mark.parametrize("name", GOOD)
def test_the_clean_result(name):
    data, asked, dtype, values = GOOD[name]
    x = Cpu().tensor(data, asked)
    assert (x.dtype, x.tolist()) == (dtype, values)


def test_a_plain_nan_is_a_value():
    assert np.isnan(Cpu().tensor(pd.Series([np.nan])).numpy()).all()


BAD = {
    "nullable": (pd.Series([1, None], dtype="Int64"), "data has missing values (1)"),
    "categorical": (pd.Categorical([1, None, None]), "missing values (2)"),
    "frame": (pd.DataFrame({"age": [1, None]}).convert_dtypes(), "data['age'] has missing"),
    "arrow": (pa.array([1, None]), "missing values"),
    "arrow table": (pa.table({"age": [1.5, None]}), "data['age'] has missing"),
    "text": (pd.DataFrame({"a": [1], "b": ["1"]}), "not text, in data['b']"),
    "dates": (pd.Series(pd.to_datetime(["2020"])), "not datetime64"),
    "column of lists": (pd.Series([[1, 2]]), "object array of list"),
    "sparse": (sparse.csr_matrix(np.eye(2)), "sparse csr_matrix. Call toarray() first."),
    "sparse dict": (sparse.dok_array(np.eye(2)), "Call toarray() first."),
    "exponents": (torch.ones(2).to(torch.float8_e8m0fnu), "DLPack's type 14 of 8 bits"),
}


@pytest.mark.parametrize("name", BAD)
def test_the_cause_is_named(name):
    data, wording = BAD[name]
    with pytest.raises(DtypeError, match=re.escape(wording)):
        Cpu().tensor(data, f32)


def test_a_lazily_negated_tensor_does_not_lose_its_sign():
    with pytest.raises(BufferError, match="resolve_neg"):
        Cpu().tensor(torch.tensor([1 + 2j]).conj().imag)


def test_a_pytorch_state_dict_loads():
    theirs = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2), torch.nn.PReLU())
    theirs(x := torch.randn(5, 3))
    ours = nn.Linear(3, 2) >> nn.BatchNorm1d(2) >> nn.PReLU()
    ours.load(theirs.bfloat16().state_dict())
    expected = theirs.float().eval()(x).detach()
    np.testing.assert_allclose(ours(Cpu().tensor(x)).numpy(), expected, atol=1e-5)


def test_another_librarys_tensor_is_named_as_such():
    with pytest.raises(TypeError, match=r"not torch\.Tensor\. Make one"):
        Cpu().ones((2,)) + torch.ones(2)
