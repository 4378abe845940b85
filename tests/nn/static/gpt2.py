"""GPT-2: fused QKV, tied embeddings, causal mask, KV-cache generation."""

from dataclasses import dataclass
from typing import TypeAlias

import shaped
from shaped import Cpu, Dim, Tensor, i64, nn, optim


class Batch(Dim): ...


class Seq(Dim): ...


class Key(Dim): ...


class Pos(Dim): ...


class Vocab(Dim): ...


class Embed(Dim): ...


class Qkv(Dim): ...


class Role(Dim): ...


class Heads(Dim): ...


class HeadDim(Dim): ...


class Ff(Dim): ...


Tokens: TypeAlias = Tensor[tuple[Batch, Seq], i64]
Stream: TypeAlias = Tensor[tuple[Batch, Seq, Embed]]
Past: TypeAlias = Tensor[tuple[Batch, Heads, Key, HeadDim]]
Cache: TypeAlias = tuple[Past, Past]


@dataclass(frozen=True)
class Config:
    vocab: Vocab
    context: Pos
    embed: Embed
    heads: Heads
    layers: int


class Attention(nn.Module):
    def __init__(self, c: Config) -> None:
        self.parts = (Role(3), c.heads, HeadDim(c.embed // c.heads))
        self.qkv = nn.Linear(c.embed, Qkv(3 * c.embed))
        self.proj = nn.Linear(c.embed, c.embed)

    def forward(self, x: Stream, past: Cache | None) -> tuple[Stream, Cache]:
        q, k_new, v_new = (
            t.transpose(Seq, Heads) for t in self.qkv(x).split(Qkv, into=self.parts).unbind(Role)
        )
        k, v = k_new.rename(Seq, Key), v_new.rename(Seq, Key)
        if past is not None:
            k, v = past[0].concat(k, Key, into=Key), past[1].concat(v, Key, into=Key)
        scores = q @ k.mT * q.shape[3] ** -0.5
        _, _, seq, key = scores.shape
        rows = (x.device.arange(seq) + (key - seq)).broadcast_to((seq, key))
        att = scores.masked_fill(rows < x.device.arange(key), float("-inf")).softmax(Key)
        return self.proj((att @ v).transpose(Heads, Seq).merge(Heads, HeadDim, into=Embed)), (k, v)


class Block(nn.Module):
    def __init__(self, c: Config) -> None:
        self.ln, self.attn = nn.LayerNorm(c.embed), Attention(c)
        ff = Ff(4 * c.embed)
        self.mlp = (
            nn.LayerNorm(c.embed)
            >> nn.Linear(c.embed, ff)
            >> nn.FastGeLU()
            >> nn.Linear(ff, c.embed)
            >> nn.Dropout(0.1)
        )

    def forward(self, x: Stream, past: Cache | None) -> tuple[Stream, Cache]:
        a, cache = self.attn(self.ln(x), past)
        x = x + a
        return x + self.mlp(x), cache


class Gpt(nn.Module):
    def __init__(self, c: Config) -> None:
        self.wte, self.wpe = nn.Embedding(c.vocab, c.embed), nn.Embedding(c.context, c.embed)
        self.blocks = [Block(c) for _ in range(c.layers)]
        self.ln = nn.LayerNorm(c.embed)
        self.head = nn.Linear(c.embed, c.vocab, bias=False)
        self.head.weight = self.wte.weight

    def forward(
        self, ids: Tokens, past: list[Cache] | None = None
    ) -> tuple[Tensor[tuple[Batch, Seq, Vocab]], list[Cache]]:
        start = past[0][0].shape[2] if past else 0
        x = self.wte(ids) + self.wpe(ids.device.arange(ids.shape[1]) + start)
        caches: list[Cache] = []
        for i, block in enumerate(self.blocks):
            x, cache = block(x, past[i] if past else None)
            caches.append(cache)
        return self.head(self.ln(x)), caches


def generate(model: Gpt, prompt: Tokens, steps: int) -> Tokens:
    out, new = prompt, prompt
    past: list[Cache] | None = None
    for _ in range(steps):
        logits, past = model(new, past)
        new = logits[:, -1:].argmax(Vocab)
        out = out.concat(new, Seq, into=Seq)
    return out


dev = Cpu()
model = Gpt(Config(Vocab(11), Pos(16), Embed(8), Heads(2), 2)).to(dev)
opt = optim.AdamW(model, lr=1e-3)


@shaped.jit
def step(ids: Tokens) -> Tensor[tuple[()]]:
    with model.training():
        loss = nn.cross_entropy(model(ids[:, :-1])[0], ids[:, 1:])
    opt.update(loss.backward().clip_norm(1.0))
    return loss


prompt = dev.zeros((Batch(2), Seq(4)), i64)
print(step(prompt).item(), generate(model, prompt, 3).shape)
