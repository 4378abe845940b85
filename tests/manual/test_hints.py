import re

import pytest

import shaped
from shaped import nn, optim
from shaped.tensor import hints
from tests.manual import spellings

TABLES = {
    "x": hints.TENSOR,
    "model.weight": hints.TENSOR,
    "dev": hints.DEVICE,
    "model": hints.MODULE,
    "opt": hints.OPTIMIZER,
    "shaped": hints.SHAPED,
    "nn": hints.NN,
    "optim": hints.OPTIM,
}


@pytest.mark.parametrize("owner", TABLES)
def test_each_name_is_absent_and_gives_its_hint(owner):
    found = eval(owner, spellings.setting())
    for name, hint in TABLES[owner].items():
        with pytest.raises(AttributeError, match=re.escape(f"{name!r}. {hint}")):
            getattr(found, name)
    assert not TABLES[owner].keys() & dir(found)


def test_what_the_hints_point_to_exists():
    names = spellings.setting()
    names |= {"a": names["x"], "module": names["model"], "parameter": names["model"].weight}
    for table in TABLES.values():
        for hint in table.values():
            for path in re.findall(r"\b[a-z]+(?:\.\w+)+", hint):
                eval(path, names)


@pytest.mark.parametrize("module", [shaped, nn, optim])
def test_any_other_name_is_simply_absent(module):
    with pytest.raises(AttributeError, match=r"has no attribute 'nothing'$"):
        _ = module.nothing


def test_a_tensor_gives_the_hint_for_an_assignment_too():
    with pytest.raises(AttributeError, match="freeze"):
        nn.Linear(2, 2).weight.requires_grad = False


def test_a_module_may_use_the_names_itself():
    class Mine(nn.Module):
        def __init__(self):
            self.children = [nn.Linear(2, 2, bias=False)]

        def train(self):
            return "trained"

    mine = Mine()
    assert mine.train() == "trained"
    assert list(mine.parameters()) == ["children.0.weight"]
    assert {"children", "train"} <= set(dir(mine))


def test_calling_the_tensor_package():
    with pytest.raises(TypeError, match="A device makes tensors"):
        shaped.tensor([1.0])
