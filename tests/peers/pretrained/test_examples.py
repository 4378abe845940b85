"""The examples that load published weights, beside the same files in PyTorch."""

import re

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from tokenizers import Tokenizer

from examples import gpt2, minilm, resnet
from shaped import Cpu, i64


def close(got, expected):
    np.testing.assert_allclose(got.numpy(), expected.numpy(), rtol=0, atol=1e-4, strict=True)


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


def test_distilgpt2_gives_the_same_logits_with_a_cache_and_the_known_text():
    model, peer = gpt2.pretrained(), transformers.GPT2LMHeadModel.from_pretrained(gpt2.REPOSITORY)
    tokenizer = Tokenizer.from_file(hf_hub_download(gpt2.REPOSITORY, "tokenizer.json"))
    ids = tokenizer.encode("The quick brown foxes are a common sight in the wild").ids
    tokens, expected = (
        Cpu().tensor([ids], i64).named(gpt2.Batch, gpt2.Seq),
        peer(torch.tensor([ids])).logits,
    )

    past = None
    for start, stop in ((0, 4), (4, 5), (5, 6), (6, len(ids))):
        logits, past = model(tokens[:, start:stop], past)
        close(logits, expected[:, stop - 1])

    greedy = [token[0, 0].item() for token in gpt2.generate(model, tokens[:, :4], len(ids) - 4)]
    assert tokenizer.decode(greedy) == "es are a common sight in the wild"
    (sampled,) = gpt2.generate(model, tokens[:, :4], 1, temperature=5)
    assert sampled[0, 0].item() in expected[0, 3].topk(40).indices


def test_minilm_gives_the_same_embeddings():
    sentences = ["A cat sits on the mat.", "A kitten rests on a rug, half asleep.", "Stocks fell."]
    vectors = minilm.pretrained()(*minilm.tokenize(sentences, Cpu()))

    inputs = transformers.AutoTokenizer.from_pretrained(minilm.REPOSITORY)(
        sentences, padding=True, return_tensors="pt"
    )
    tokens = transformers.BertModel.from_pretrained(minilm.REPOSITORY)(**inputs).last_hidden_state
    present = inputs["attention_mask"][..., None]
    close(vectors, torch.nn.functional.normalize((tokens * present).sum(1) / present.sum(1)))
    _, near, far = (vectors @ vectors[0]).tolist()
    assert near > far + 0.3


def in_transformers(name):
    """Where `transformers` keeps one of timm's entries."""
    name = re.sub(r"^(conv|bn)1", r"resnet.embedder.embedder.\1", name)
    name = re.sub(r"^layer(\d)", lambda m: f"resnet.encoder.stages.{int(m[1]) - 1}.layers", name)
    name = re.sub(r"(conv|bn)(\d)", lambda m: f"layer.{int(m[2]) - 1}.{m[1]}", name)
    name = name.replace("downsample.0", "shortcut.conv").replace("downsample.1", "shortcut.bn")
    name = name.replace(".conv.", ".convolution.").replace(".bn.", ".normalization.")
    return name.replace("fc.", "classifier.1.")


def test_resnet18_gives_the_same_logits_and_sees_the_palace():
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    peer = transformers.ResNetForImageClassification(config).eval()
    weights = load_file(hf_hub_download(resnet.REPOSITORY, "model.safetensors"))
    peer.load_state_dict({in_transformers(name): x for name, x in weights.items()})

    photo = resnet.prepare(resnet.sample_photo(), Cpu())
    logits = resnet.pretrained()(photo)
    close(logits, peer(torch.from_numpy(photo.numpy())).logits)
    assert "palace" in [resnet.labels()[i] for i in logits[0].topk(5)[1].tolist()]
