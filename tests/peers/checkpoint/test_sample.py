"""tests/checkpoint/version1-optimizers.safetensors is PyTorch's run, written as the manual says.

None of our code takes part. The file's `extra` has PyTorch's weights two steps later.
"""

import json

import torch
from safetensors import safe_open

from tests.checkpoint.test_optimizers import FIXTURE, KEY, SETTINGS, START, slope, trained_in

STATES = {
    "momentum_buffer": "velocity",
    "exp_avg": "mean",
    "grad_avg": "mean",
    "exp_avg_sq": "square",
    "square_avg": "square",
    "max_exp_avg_sq": "peak",
}
DTYPES = {"nesterov": torch.float64, "half": torch.bfloat16}
FIXED = {"nesterov", "centered", "amsgrad"}


def sample():
    """The entries and the record."""
    entries = {"count": torch.tensor(3), "seen": torch.tensor([True, False])}
    optimizers, later = [], {}
    for number, (name, (kind, settings)) in enumerate(SETTINGS.items()):
        dtype = DTYPES.get(name, torch.float32)
        wide = torch.promote_types(dtype, torch.float32)
        weights = {x: torch.tensor(values, dtype=wide) for x, values in START.items()}
        groups = [{"params": [weights["w"], weights["idle"]]}, {"params": weights["b"], "lr": 0.25}]
        opt = getattr(torch.optim, kind)(groups, **settings)
        schedule = torch.optim.lr_scheduler.LambdaLR(opt, lambda taken: (taken + 1) / 8)
        for taken in range(5):
            if taken == 3:
                kept = set()
                for x, weight in weights.items():
                    entries[f"{name}.{x}"] = weight.to(dtype, copy=True)
                    state = {STATES[k]: v for k, v in opt.state[weight].items() if k != "step"}
                    kept |= state.keys()
                    state |= {"master": weight} if state and dtype != wide else {}
                    for part, tensor in state.items():
                        entries[f"{KEY}/{number}/{part}/{name}.{x}"] = tensor.clone()
            for x in trained_in(taken):
                weights[x].grad = torch.tensor(slope(x, taken), dtype=wide)
            opt.step()
            schedule.step()
            opt.zero_grad()
        later |= {f"{name}.{x}": weight.to(dtype).tolist() for x, weight in weights.items()}
        optimizers.append(
            {
                "kind": kind,
                "variant": sorted(kept | settings.keys() & {"nesterov"}),
                "steps": 3,
                "settings": {key: value for key, value in settings.items() if key not in FIXED},
                "groups": [{"parameters": [f"{name}.b"], "settings": {"lr": 0.25}}],
                "parameter_steps": {f"{name}.w": 3, f"{name}.b": 2},
            }
        )
    fields = "examples", "batch_size", "total", "shuffle", "seed", "taken"
    batches = (7, 2, 4, True, -3, 1), (7, 2, 3, False, 0, 2), (9, 9, 1, True, None, 0)
    return entries, {
        "version": 1,
        "random": [-12345, 678],
        "optimizers": optimizers,
        "batches": [dict(zip(fields, x, strict=True)) for x in batches],
        "extra": {"later": later},
    }


def test_the_sample_is_what_pytorch_gives():
    entries, record = sample()
    with safe_open(FIXTURE, "pt") as file:
        saved = json.loads(file.metadata()[KEY])
        torch.testing.assert_close({x: file.get_tensor(x) for x in file.offset_keys()}, entries)
    torch.testing.assert_close(saved.pop("extra"), record.pop("extra"), rtol=1e-5, atol=0)
    assert saved == json.loads(json.dumps(record))
