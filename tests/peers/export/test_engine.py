"""`Engine`, on the Cuda harness, with onnxruntime standing in for TensorRT's runtime.

That shows what it passes and checks, and not that TensorRT answers as documented. With
SHAPED_TEST_GPU=1, the same tests build real engines and run them.
"""

import functools
import weakref
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

import shaped
from shaped import CheckpointError, DeviceMismatch, Dim, DtypeError, ShapeError, export, f16, nn
from shaped.export import engine as loader
from shaped.export.extras import tensorrt_package
from tests.peers.cuda import harness
from tests.peers.cuda.conftest import gpu  # noqa: F401

trt = tensorrt_package()
RANGE = 1, 8


class Batch(Dim): ...


class Model(nn.Module):
    def __init__(self):
        self.layer = nn.Linear(5, 3)

    def forward(self, x, weights):
        y = self.layer(x).relu() * weights.unsqueeze(1)
        return y, y.argmax(1)


class StandIn:
    """An engine and its context in one, over an ONNX file."""

    def __init__(self, plan):
        self.session = onnxruntime.InferenceSession(plan)
        self.inputs = [x.name for x in self.session.get_inputs()]
        self.tensors = {
            x.name: x for x in (*self.session.get_inputs(), *self.session.get_outputs())
        }
        self.num_io_tensors, self.shapes, self.addresses = len(self.tensors), {}, {}

    def create_execution_context(self):
        return self

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_mode(self, name):
        return trt.TensorIOMode.INPUT if name in self.inputs else trt.TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return trt.float32 if self.tensors[name].type == "tensor(float)" else trt.int64

    def get_tensor_location(self, name):
        return trt.TensorLocation.DEVICE

    def infer_shapes(self):
        if len({shape[0] for shape in self.shapes.values()}) > 1:
            raise RuntimeError("Shape inference failed")
        return []

    def _shape(self, name, batch):
        return trt.Dims([batch if size == "Batch" else size for size in self.tensors[name].shape])

    def get_tensor_shape(self, name):
        return self._shape(name, self.shapes["x"][0] if self.shapes else -1)

    def get_tensor_profile_shape(self, name, profile):
        return [self._shape(name, batch) for batch in (RANGE[0], 2, RANGE[1])]

    def set_input_shape(self, name, shape):
        self.shapes[name] = trt.Dims(shape)
        return True

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return True

    def execute_async_v3(self, stream):
        places = {
            name: (at, tuple(self.get_tensor_shape(name))) for name, at in self.addresses.items()
        }
        harness.bindings.streams[stream].put(functools.partial(self._run, places))
        return True

    def _run(self, places):
        arrays = {}
        for name, (address, shape) in places.items():
            dtype = np.dtype(trt.nptype(self.get_tensor_dtype(name)))
            memory = harness.bindings.machine.bytes_at(
                address, int(np.prod(shape)) * dtype.itemsize
            )
            arrays[name] = memory.view(dtype).reshape(shape)
        outputs = [name for name in arrays if name not in self.inputs]
        results = self.session.run(outputs, {name: arrays[name] for name in self.inputs})
        for name, result in zip(outputs, results, strict=True):
            arrays[name][...] = result


def test_the_stand_in_has_only_what_tensorrt_has():
    public = {name for name in vars(StandIn) if not name.startswith("_")}
    assert public <= {*dir(trt.ICudaEngine), *dir(trt.IExecutionContext)}


def arguments(batch, device):
    return device.normal((Batch(batch), 5)), device.normal((Batch(batch),))


@pytest.fixture
def loaded(gpu, tmp_path, monkeypatch):  # noqa: F811
    model, path = Model(), tmp_path / "model.engine"
    build = export.tensorrt if harness.ON_GPU else export.onnx
    build(model, arguments(2, shaped.Cpu()), path, dynamic={Batch: RANGE})
    if not harness.ON_GPU:
        runtime = SimpleNamespace(
            deserialize_cuda_engine=lambda plan: StandIn(plan) if plan else None
        )
        package = SimpleNamespace(**vars(trt) | {"Runtime": lambda logger: runtime})
        monkeypatch.setattr(loader, "tensorrt_package", lambda: package)
    engine = export.Engine(path, gpu)
    yield model, engine
    engine._release()  # While the harness is still there to wait for.


def test_it_runs_at_each_size_and_keeps_earlier_results(loaded):
    model, engine = loaded
    assert (engine.inputs, engine.outputs) == (("x", "weights"), ("output.0", "output.1"))
    batches = [arguments(batch, shaped.Cpu()) for batch in (1, 8, 3)]
    # The rows are reversed on the GPU, so that the engine is given strided tensors.
    results = [engine(*(x.to(engine.device)[::-1] for x in batch)) for batch in batches]
    for batch, found in zip(batches, results, strict=True):
        for y, expected in zip(found, model(*batch), strict=True):
            assert y.device is engine.device
            np.testing.assert_allclose(y.numpy()[::-1], expected.numpy(), 2e-3, 2e-3, strict=True)


def test_wrong_inputs_never_reach_tensorrt(loaded):
    _, engine = loaded
    upload = lambda *shape, dtype=shaped.f32: engine.device.tensor(np.ones(shape), dtype)  # noqa: E731
    x, weights = upload(2, 5), upload(2)
    for given, error, wording in [
        ((x,), TypeError, r"takes \(x, weights\), not 1"),
        ((x.numpy(), weights), TypeError, "expected a tensor"),
        ((x.to(shaped.Cpu()), weights), DeviceMismatch, "x is on Cpu"),
        ((upload(2, 5, dtype=f16), weights), DtypeError, "x is f32, not f16"),
        ((upload(9, 5), upload(9)), ShapeError, r"x is \(1, 5\) to \(8, 5\), not \(9, 5\)"),
        ((weights, weights), ShapeError, r"not \(2,\)"),
        ((x, upload(3)), ShapeError, r"\(2, 5\), \(3,\) do not go together"),
    ]:
        with pytest.raises(error, match=wording):
            engine(*given)
    with pytest.raises(shaped.JitError, match="Engine"):
        shaped.jit(lambda x, weights: engine(x, weights))(x, weights)
    assert engine(x, weights)[0].shape == (2, 3)


@pytest.mark.skipif(harness.ON_GPU, reason="it watches the stand-in")
def test_it_is_freed_only_after_its_work(loaded, tmp_path, monkeypatch):
    events, gpu_ = [], loaded[1].device.backend.gpu
    monkeypatch.setattr(gpu_, "wait", lambda: events.append("waited"))
    engine = export.Engine(tmp_path / "model.engine", loaded[1].device)
    weakref.finalize(engine._context, events.append, "freed")
    del engine
    assert events == ["waited", "freed"]


@pytest.mark.skipif(harness.ON_GPU, reason="it changes the stand-in")
@pytest.mark.parametrize(
    ("method", "answer", "wording"),
    [("dtype", trt.DataType.FP8, "x is FP8"), ("location", trt.TensorLocation.HOST, "on the host")],
)
def test_a_plan_with_tensors_that_cuda_lacks(
    method, answer, wording, loaded, tmp_path, monkeypatch
):
    monkeypatch.setattr(StandIn, f"get_tensor_{method}", lambda self, name: answer)
    with pytest.raises(CheckpointError, match=wording):
        export.Engine(tmp_path / "model.engine", loaded[1].device)


def test_a_wrong_file_or_device(loaded, tmp_path):
    (tmp_path / "empty").touch()
    with pytest.raises(CheckpointError, match=r"TensorRT cannot load .*empty"):
        export.Engine(tmp_path / "empty")
    with pytest.raises(TypeError, match="runs on a Cuda device, not on Cpu"):
        export.Engine(tmp_path / "model.engine", shaped.Cpu())
