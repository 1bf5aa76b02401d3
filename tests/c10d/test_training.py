"""Tests DDP, FSDP2 and DTensor on the backend "accel", the DDP hook, and the training example."""

import copy
import runpy
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import accel
from accel.testing.conformance import reference
from accel.testing.conformance.reference import assert_same_bits
from support.accelerators import NCCL
from support.collectives import watching_gloo
from support.commands import ROOT
from support.ranks import Ranks, assert_ranks_agree, on
from support.shared_memory import segments

pytestmark = pytest.mark.slow


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(24, 300), nn.Tanh(), nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 12)
    )


def loss_of(model, rank, step=0):
    generator = torch.Generator().manual_seed(100 * step + rank)
    batch = torch.randn(5, 24, generator=generator, device="cpu")
    return model(batch.to(torch.get_default_device())).float().square().mean()


def gradients_by_rank(model, size, step=0):
    """Returns, for each parameter, the local gradient that each of `size` ranks would compute."""
    weights = list(model.parameters())
    each = [torch.autograd.grad(loss_of(model, rank, step), weights) for rank in range(size)]
    return list(zip(*each, strict=True))


def bits_of(model):
    return b"".join(reference.raw(weight) for weight in model.parameters())


def train(model, rank, steps=3):
    """Trains `model` on this rank's batches, and returns the bytes of its parameters."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(steps):
        optimizer.zero_grad()
        loss_of(model, rank, step).backward()
        optimizer.step()
    return bits_of(model)


def train_alone(size, average, steps=3):
    """Simulates `train` on `size` ranks in one process. `average` combines the ranks' gradients."""
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(steps):
        by_rank = gradients_by_rank(model, size, step)
        for weight, gradients in zip(model.parameters(), by_rank, strict=True):
            weight.grad = average(gradients).to(weight.device)
        optimizer.step()
    return bits_of(model)


@pytest.mark.distributed([3, 4])
def test_ddp_gives_the_same_bits_whatever_the_buckets_and_the_transport(rank):
    size = dist.get_world_size()
    with watching_gloo() as in_gloo:
        results = {
            train(DistributedDataParallel(network(), bucket_cap_mb=cap), rank)
            for cap in (0.001, 0.1, 25)
        }
    assert in_gloo == set()
    # DDP scales each gradient first, and then sums.
    assert results == {train_alone(size, lambda gs: reference.reduce([g * (1 / size) for g in gs]))}


class Branching(nn.Module):
    """A model with a sparse gradient, and with heads that some or all ranks leave unused."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.norm = nn.Embedding(20, 4, sparse=True), nn.BatchNorm1d(4)
        self.heads = nn.ModuleList(nn.Linear(4, 1) for _ in range(3))

    def forward(self, rank):
        return self.heads[rank % 2](self.norm(self.words(torch.arange(3) * rank)).exp()).sum()


@pytest.mark.distributed(4)
@on("shm")
def test_ddp_with_unused_and_sparse_parameters_uneven_inputs_and_powersgd(rank):
    with watching_gloo() as in_gloo:
        model = DistributedDataParallel(Branching(), find_unused_parameters=True)
        model(rank).backward()
        alone = Branching()
        sum(alone(r) / 4 for r in range(4)).backward()
        for ours, theirs in zip(model.parameters(), alone.parameters(), strict=True):
            assert (ours.grad is None) == (theirs.grad is None)
            if ours.grad is not None:
                torch.testing.assert_close(ours.grad.to_dense(), theirs.grad.to_dense())

        model = DistributedDataParallel(network())
        with model.join():
            train(model, rank, steps=1 + rank)
        uneven = bits_of(model)

        # This hook starts collectives within callbacks, and waits for them there.
        model = DistributedDataParallel(network(), bucket_cap_mb=0.01)
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        compressed = train(model, rank, steps=5)
    assert in_gloo == set()
    assert_ranks_agree((uneven, compressed))


def train_for_ever(rank, hook):
    model = DistributedDataParallel(network())
    if hook:
        model.register_comm_hook(None, accel.ddp_hook())
    train(model, rank, steps=10**9)


@pytest.mark.parametrize("hook", [False, True])
def test_ddp_names_a_dead_rank(hook):
    with Ranks(3, "shm") as ranks:
        ranks.start(train_for_ever, hook)
        time.sleep(1)
        ranks.signal(1, signal.SIGKILL)
        for outcome in ranks.outcomes([0, 2]):
            assert "rank 1 died" in str(outcome.error)


@pytest.mark.distributed(4)
@on("shm")
@pytest.mark.parametrize(
    ("shape", "dtype"), [((4,), torch.float32), ((4,), torch.bfloat16), ((2, 2), torch.float32)]
)
def test_fsdp2_gives_the_canonical_mean(rank, shape, dtype):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards")[-len(shape) :])
    model, policy = network(), MixedPrecisionPolicy(dtype, reduce_dtype=dtype)
    alone = copy.deepcopy(model).to(dtype)
    alone.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
    with watching_gloo() as in_gloo:
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh, mp_policy=policy)
        loss_of(model, rank).backward()
        gradients = [weight.grad.full_tensor() for weight in model.parameters()]
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1e9).full_tensor()
    assert in_gloo == set()
    # Dividing by four is exact, so it does not matter whether FSDP divides before or after the sum.
    right = [reference.reduce(each, "mean").float() for each in gradients_by_rank(alone, 4)]
    for ours, theirs in zip(gradients, right, strict=True):
        assert_same_bits(ours, theirs)
    torch.testing.assert_close(norm, torch.cat([g.flatten() for g in right]).norm())


@pytest.mark.distributed(2)
def test_fsdp2_keeps_its_buffers_in_symmetric_memory_only_if_asked(rank, transport):
    group, before, weights = dist.new_group(), None, []
    for is_asked in (False, True):
        model, mesh = network(), DeviceMesh.from_group(group, "cpu")
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh).set_allocate_memory_from_process_group_for_comm(is_asked)
        optimizer, buffers = torch.optim.SGD(model.parameters(), lr=0.5), []
        accel.barrier(group)
        before = before or len(segments())
        for step in range(4):
            # The gradients accumulate, so a buffer that was reused too early would change them.
            loss_of(model, rank, step).backward()
            optimizer.step()
            buffers.append(set(segments()))
        assert (len(buffers[-1]) > before) == (is_asked and transport == "shm")
        assert buffers[-1] == buffers[-2]
        weights.append([reference.raw(weight.full_tensor()) for weight in model.parameters()])
    assert weights[0] == weights[1]
    dist.destroy_process_group(group)


@pytest.mark.distributed(2)
@on("shm")
def test_ddp_keeps_its_buckets_in_symmetric_memory_only_if_asked(rank, monkeypatch):
    group = dist.new_group()
    plain = DistributedDataParallel(network(), process_group=group)
    right, before = train(plain, rank), len(segments())
    monkeypatch.setenv("DDP_DISABLE_COMM_MEM", "0")
    model = DistributedDataParallel(network(), process_group=group)
    assert train(model, rank) == right
    assert (len(segments()) > before) == accel.is_torch_equal_or_newer("2.16.0.dev")
    dist.destroy_process_group(group)


@pytest.mark.distributed(4)
@on("shm")
def test_dtensor_on_a_two_dimensional_mesh(rank):
    mesh = init_device_mesh("cpu", (2, 2))
    values = [t.view(8, 6) for t in reference.random_tensors(0, 4, 48, torch.float32)]
    column, row = values[rank % 2 :: 2], values[rank // 2 * 2 :][:2]
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.randint(9, (8, 8), generator=generator).float() for _ in range(2))
    with watching_gloo() as in_gloo:
        for op, name in (("sum", "sum"), ("avg", "mean")):
            partial = DTensor.from_local(values[rank], mesh, [Partial(op), Shard(1)])
            whole = partial.redistribute(mesh, [Replicate(), Shard(1)]).to_local()
            assert_same_bits(whole + 0, reference.reduce(column, name) + 0)
            partial = DTensor.from_local(values[rank], mesh, [Shard(1), Partial(op)])
            part = partial.redistribute(mesh, [Shard(1), Shard(0)]).to_local()
            assert_same_bits(part + 0, reference.reduce(row, name).chunk(2)[rank % 2] + 0)

        x = distribute_tensor(left, mesh, [Shard(0), Shard(1)])
        w = distribute_tensor(right, mesh, [Replicate(), Shard(0)]).requires_grad_()
        product = (x @ w).full_tensor()
        product.sum().backward()
        assert torch.equal(product, left @ right)
        assert torch.equal(w.grad.full_tensor(), left.t() @ torch.ones(8, 8))
    assert in_gloo == set()


@pytest.mark.distributed(3)
@on("shm", NCCL)
def test_the_hook_is_deterministic_or_lossy_as_asked(rank):
    results = set()
    for cap in (0.001, 25):
        model = DistributedDataParallel(network(), bucket_cap_mb=cap)
        model.register_comm_hook(None, accel.ddp_hook(deterministic=True))
        results.add(train(model, rank))
    assert results == {train_alone(3, lambda gradients: reference.reduce(gradients, "mean"))}

    by_rank = gradients_by_rank(network(), 3)
    right = torch.cat([reference.reduce(gradients, "mean").flatten() for gradients in by_rank])
    model = DistributedDataParallel(network(), process_group=(group := dist.new_group()))
    model.register_comm_hook(group, accel.ddp_hook(codec="int8"))
    loss_of(model, rank).backward()
    lossy = torch.cat([weight.grad.flatten() for weight in model.parameters()]).cpu()
    assert 1e-4 < (lossy - right).norm() / right.norm() < 0.02
    assert_ranks_agree((results.pop(), reference.raw(lossy)))


@pytest.mark.distributed(3)
@on("shm")
def test_the_hook_averages_sparse_gradients(rank):
    def gradient(model, rank):
        (model(torch.arange(3) * rank) * (rank + 1)).exp().sum().backward()
        return next(model.parameters()).grad

    model = DistributedDataParallel(Branching().words)
    model.register_comm_hook(None, accel.ddp_hook())
    ours = gradient(model, rank)
    parts = [gradient(Branching().words, r).coalesce().to_dense() for r in range(3)]
    assert ours.is_sparse
    assert_same_bits(ours.to_dense(), reference.reduce(parts, "mean"))


def test_the_hook_checks_its_options_at_once():
    with pytest.raises(ValueError, match="determinism is asked for"):
        accel.ddp_hook(codec="int4", deterministic=True)


def run_the_example(rank):
    with torch.device("cpu"):
        names = runpy.run_path(str(ROOT / "examples/train_digits.py"))
    assert names["accuracy"] > 0.9
    return bits_of(names["model"])


@pytest.mark.parametrize("transport", ["shm", NCCL])
def test_the_example_gives_the_same_bits_on_any_number_of_ranks(transport):
    results = []
    for size in (1, 3) if transport == "shm" else (1, 2):
        with Ranks(size, transport) as ranks:
            results += ranks.run(run_the_example)
    assert len(set(results)) == 1
