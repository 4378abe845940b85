"""With no launcher a script runs as one rank, and needs no MPI."""

import sys

import pytest

from shaped import Cpu, DtypeError, ShapeError, data, distributed, optim
from shaped.distributed import GroupError, launch
from tests.optim.probes import Probe


@pytest.fixture(autouse=True)
def _plain_process(monkeypatch):
    monkeypatch.setattr(launch, "_group", None)
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    for name in *launch._SIZES, *launch._RANKS:
        monkeypatch.delenv(name, raising=False)


def test_collectives_of_one_rank():
    group = distributed.init("cpu")
    assert (group.rank, group.size, group.device) == (0, 1, Cpu())
    assert distributed.init() is group
    x = group.device.tensor([1.0, 2.0]).trace()
    for op in "sum", "mean", "max", "min":
        assert group.all_reduce(x, op).tolist() == [1, 2]
    assert group.broadcast(x).tolist() == group.average(x).tolist() == [1, 2]
    assert group.all_gather(x).tolist() == [[1, 2]]
    loss = group.all_gather(group.broadcast(group.all_reduce(x * x))).sum()
    assert loss.backward()[x].tolist() == [2, 4]
    group.barrier()


def test_training_and_resuming(tmp_path):
    group, model = distributed.init("cpu"), Probe(w=0.0)
    group.broadcast_parameters(model)
    opt = optim.SGD(model, lr=1)
    for (x,) in data.batches(Cpu().arange(5), batch_size=2, shard=group):
        opt.update(group.average(model.loss(w=x.sum().item()).backward()))
    group.save(tmp_path / "run", model, opt, extra={"epoch": 1})
    fresh = Probe(w=7.0)
    assert group.restore(tmp_path / "run", fresh, optim.SGD(fresh)) == {"epoch": 1}
    assert fresh.w.item() == -10


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("PMI_SIZE", "2", "need mpi4py"),
        ("OMPI_COMM_WORLD_SIZE", "8", "need mpi4py"),
        ("SLURM_STEP_NUM_TASKS", "2", "need mpi4py"),
        ("PMIX_RANK", "0", "need mpi4py"),
        ("WORLD_SIZE", "2", "as under torchrun"),
    ],
)
def test_launched_processes_never_train_alone_by_accident(monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(GroupError, match=message):
        distributed.init()


@pytest.mark.parametrize(("visible", "index"), [(None, 2), ("4,5,6", 2), ("6", 0), ("GPU-8f3a", 0)])
def test_each_rank_takes_its_own_gpu(monkeypatch, visible, index):
    monkeypatch.setattr(launch, "Cuda", lambda index: f"gpu {index}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert launch._own_gpu(2, "auto") == f"gpu {index}"
    assert launch._own_gpu(2, "cpu") is None


def test_a_launcher_of_one_process_needs_no_mpi(monkeypatch):
    monkeypatch.setenv("PMI_SIZE", "1")
    monkeypatch.setenv("PMI_RANK", "0")
    assert distributed.init("cpu").size == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda g, x: g.all_reduce(x, "prod"), ValueError, "not 'prod'"),
        (lambda g, x: g.all_reduce(x, "mean"), DtypeError, "floating-point"),
        (lambda g, x: g.all_reduce(1.0), TypeError, "all_reduce: expected a tensor"),
        (lambda g, x: g.all_gather([x]), TypeError, "all_gather: expected a tensor"),
        (lambda g, x: g.broadcast(x, 1), ValueError, "no rank 1 in a group of 1"),
        (lambda g, x: g.average(x), DtypeError, "floating-point"),
        (lambda g, x: g.average(x, weight=-1), ValueError, "weight cannot be -1"),
        (lambda g, x: g.average(x, weight=x), ShapeError, "average: weight"),
        (lambda g, x: g.broadcast_parameters({}), TypeError, "takes the model itself"),
        (lambda g, x: distributed.init("gpu"), ValueError, "not 'gpu'"),
        (lambda g, x: distributed.init("cuda"), ValueError, "already runs on Cpu"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(distributed.init("cpu"), Cpu().arange(2))
