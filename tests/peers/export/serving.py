"""Running exported files under onnxruntime, as a user who serves them would."""

import numpy as np
import onnx
import onnxruntime

import shaped
from shaped import export

CPU = shaped.Cpu(native=False)


class Served:
    """An ONNX file that has passed the checker."""

    def __init__(self, path, exact_int8=False):
        onnx.checker.check_model(path, full_check=True)
        self.path = path
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.add_session_config_entry("session.x64quantprecision", str(int(exact_int8)))
        self.session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    @property
    def graph(self):
        return onnx.load(self.path, load_external_data=False).graph

    @property
    def ops(self):
        return [node.op_type for node in self.graph.node]

    def __call__(self, *tensors):
        names = [x.name for x in self.session.get_inputs()]
        return self.session.run(None, {n: x.numpy() for n, x in zip(names, tensors, strict=True)})

    def agrees(self, model, *tensors, tolerance=1e-4):
        expected = model(*tensors)
        expected = expected if isinstance(expected, tuple | list) else [expected]
        for found, wanted in zip(self(*tensors), expected, strict=True):
            np.testing.assert_allclose(found, wanted.numpy(), tolerance, tolerance, strict=True)


def served(folder, model, example, **settings):
    export.onnx(model, example, folder / "model.onnx", **settings)
    return Served(folder / "model.onnx")


def normal(*shape, dtype=shaped.f32):
    return CPU.normal(shape, dtype)
