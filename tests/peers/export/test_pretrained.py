"""The three pretrained examples, at other sizes than they were exported at."""

import numpy as np

from examples import gpt2, minilm, resnet
from shaped import Cpu, export, nn
from tests.peers.export.serving import Served, served


def test_distilgpt2_with_its_cache(tmp_path):
    model, dev, random = gpt2.pretrained(), Cpu(), np.random.default_rng(0)

    class Past(gpt2.Dim): ...

    class Step(nn.Module):
        def __init__(self):
            self.model = model

        def forward(self, ids, past):
            past = [nn.KVCache(*(x.rename(Past, gpt2.Seq) for x in cache)) for cache in past]
            return self.model(ids, past)

    def tokens(batch, seq):
        return dev.tensor(random.integers(50257, size=(batch, seq))).named(gpt2.Batch, gpt2.Seq)

    def arguments(batch, past, seq):
        _, caches = model(tokens(batch, past))
        caches = [nn.KVCache(*(x.rename(2, Past) for x in cache)) for cache in caches]
        return tokens(batch, seq), caches

    dynamic = {gpt2.Batch: (1, 5), gpt2.Seq: (1, 24), Past: (0, 24)}
    export.onnx(Step(), arguments(1, 2, 1), tmp_path / "gpt2.onnx", dynamic=dynamic)
    file = Served(tmp_path / "gpt2.onnx")
    for sizes in (4, 9, 1), (2, 6, 11):
        ids, past = arguments(*sizes)
        logits, caches = Step()(ids, past)
        flat = [logits, *(x for cache in caches for x in cache)]
        file.agrees(lambda *_, flat=flat: flat, ids, *(x for cache in past for x in cache))
    nothing = [dev.zeros((3, 12, 0, 64))] * 12
    np.testing.assert_allclose(file(ids := tokens(3, 7), *nothing)[0], model(ids)[0], 1e-4, 1e-4)


def test_minilm(tmp_path):
    model = minilm.pretrained()
    example = minilm.tokenize(["Stocks fell."], Cpu())
    file = served(tmp_path, model, example, dynamic=(minilm.Batch, minilm.Seq))
    sentences = ["A cat sits on the mat.", "A kitten rests on a rug, half asleep.", "No.", "Why?"]
    file.agrees(model, *minilm.tokenize(sentences, Cpu()))


def test_resnet18(tmp_path):
    model, photo = resnet.pretrained(), resnet.prepare(resnet.sample_photo(), Cpu())
    dynamic = resnet.Batch, resnet.Height, resnet.Width
    file = served(tmp_path, model, photo[:, :, :32, :32], dynamic=dynamic)
    native = {"Conv", "BatchNormalization", "Relu", "MaxPool", "Add", "ReduceMean", "Gemm"}
    assert set(file.ops) == native
    file.agrees(model, photo.concat(photo.flip(resnet.Width), resnet.Batch, into=resnet.Batch))
