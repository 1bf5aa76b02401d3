"""Tests the collectives under torch.compile, mostly with fullgraph=True."""

import os

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import accel
from accel.testing.conformance import reference
from support.accelerators import NCCL
from support.collectives import watching_gloo
from support.ranks import on, shared_port

pytestmark = pytest.mark.slow


def layer(x, w, group):
    y = accel.all_gather(x * 2, group) * w
    y = accel.reduce_scatter(y, "mean", group) + accel.reduce_scatter(y, group=group)
    nest = accel.all_reduce({"y": y, "count": [x.detach().long()]}, accel.ReduceOp.MEAN, group)
    total = accel.all_gather(nest["y"].sum(), group)
    y = accel.all_reduce(nest["y"] * total[1], dist.ReduceOp.SUM, group, deterministic=True)
    return y, nest["count"][0], accel.all_reduce(x.detach(), "max", group)


def whole_numbers(rank, *shape):
    """Returns small integers as floats, whose sums are exact in any order that a compiler picks."""
    generator = torch.Generator().manual_seed(rank)
    values = torch.randint(-3, 4, shape, generator=generator, device="cpu")
    return values.float().to(torch.get_default_device()).requires_grad_()


def check_layer(rank, compiled, group, rows, eager=layer):
    """Checks that `compiled` gives the same results and gradients as `eager`."""
    outcomes = []
    for function in (compiled, eager):
        x, w = whole_numbers(rank, rows, 3), whole_numbers(rank + 9, 3)
        results = function(x, w, group)
        outcomes.append([*results, *torch.autograd.grad(results[0].square().sum(), (x, w))])
    for ours, right in zip(*outcomes, strict=True):
        torch.testing.assert_close(ours, right)


def compile_with_dynamic_shapes(rank, backend):
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for rows in (4, 5, 6):
        check_layer(rank, compiled, None, rows)
    assert counter.frame_count == 1


@pytest.mark.distributed(2, fresh=True)
@on("shm", NCCL)
def test_inductor_traces_forward_and_backward(rank):
    compile_with_dynamic_shapes(rank, "inductor")


@pytest.mark.distributed(3)
@on("shm")
def test_each_group_gets_its_own_code(rank):
    port = shared_port()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    check_layer(rank, compiled, dist.group.WORLD, 2)
    pair = dist.new_group([0, 2], backend="gloo")
    if rank != 1:
        check_layer(rank, compiled, pair, 2)
        check_layer(rank, compiled, accel.stateless_group("localhost", port, rank // 2, 2), 2)


@pytest.mark.distributed(3)
@on("shm")
def test_activation_checkpointing(rank):
    def checkpointed(x, w, group):
        y, *rest = checkpoint(layer, accel.all_reduce(x), w, group, use_reentrant=False)
        return accel.all_reduce(y), *rest

    compiled = torch.compile(checkpointed, backend="aot_eager", fullgraph=True)
    check_layer(rank, compiled, None, 2, eager=checkpointed)


@pytest.mark.distributed(3)
@on("shm")
def test_a_call_whose_result_is_unused_is_still_made(rank):
    def both(x, y):
        first, second = accel.all_reduce(x), accel.all_reduce(y)
        return second if rank else first

    step = both if rank == 2 else torch.compile(both, backend="inductor", fullgraph=True)
    assert (
        step(torch.ones(2), torch.full((2,), 10.0)).tolist() == [[3, 3], [30, 30], [30, 30]][rank]
    )


@pytest.mark.distributed(3)
@on("shm")
def test_compiled_torch_distributed_calls_reach_the_backend(rank):
    def step(x, group):
        part = x.new_empty(100)
        dist.reduce_scatter_tensor(part, x, group=group)
        dist.all_reduce(x, dist.ReduceOp.AVG)
        return x, part

    values = reference.random_tensors(0, 3, 300, torch.bfloat16)
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    compiled(values[rank].clone(), dist.group.WORLD)
    with watching_gloo() as in_gloo:
        mean, part = compiled(values[rank].clone(), dist.group.WORLD)
    reference.assert_same_bits(mean, reference.reduce(values, "mean"))
    reference.assert_same_bits(part, reference.reduce(values).chunk(3)[rank])
    assert in_gloo == set()


@pytest.mark.distributed(3)
@on("shm")
def test_what_cannot_be_traced_is_a_graph_break(rank):
    @torch.compile(backend="aot_eager")
    def step(x):
        dist.broadcast(y := x + 1, 2)
        dist.barrier()
        dist.all_reduce(y, async_op=True).wait()
        accel.all_reduce_(y, async_op=True).wait()
        return accel.all_reduce_(y * 2, group=dist.group.WORLD)

    assert step(torch.tensor([rank])).item() == 3 * 3 * 3 * 2 * 3


@pytest.mark.distributed(3)
@on("shm")
def test_a_bad_call_in_compiled_code_tells_the_peers(rank):
    for message, call in (
        ("unsupported op", lambda x: accel.all_reduce(x + 1, "prod")),
        ("does not divide", lambda x: accel.reduce_scatter(x + 1)),
    ):
        if rank == 0:
            with pytest.raises(ValueError, match=message):
                torch.compile(call, backend="aot_eager")(torch.ones(4))
        else:
            with pytest.raises(accel.CollectiveMismatchError, match=r"rank 0: .* bad argument"):
                accel.barrier()


@pytest.mark.distributed(2, fresh=True)
@on(None)
def test_compiled_code_follows_a_new_world(rank):
    gather = torch.compile(lambda x: accel.all_gather(x), backend="aot_eager", fullgraph=True)
    sizes = [len(gather(torch.ones(1)))]
    accel.shutdown()
    os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    sizes.append(len(gather(torch.ones(1))))
    dist.init_process_group(accel.select_backend(), store=dist.HashStore(), rank=0, world_size=1)
    assert [*sizes, len(gather(torch.ones(1)))] == [2, 1, 1]
