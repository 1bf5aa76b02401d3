"""Tests all_gather, reduce_scatter, broadcast_, barrier and nested data, on every transport."""

import collections
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

import accel
from accel.collectives import coalescing
from accel.testing.conformance import reference
from support import patches
from support.accelerators import ACCELERATORS
from support.collectives import check_all, on_device
from support.ranks import gathered, given, on


@pytest.fixture(scope="module", params=["shm", "gloo", *ACCELERATORS])
def transport(request):
    return request.param


@pytest.mark.slow
@pytest.mark.distributed(3)
def test_every_dtype_and_op(rank):
    for seed, dtype in enumerate(reference.DTYPES):
        for rows in (0, 1, 700):
            check_all(rank, seed, rows, dtype)


def check_sizes(rank, sizes):
    for seed, rows in enumerate(sizes):
        for dtype in (torch.float32, torch.bfloat16):
            check_all(rank, seed, rows, dtype, ["mean"])


@pytest.mark.slow
@pytest.mark.distributed(3)
def test_large_tensors(rank):
    check_sizes(rank, [100_003, 400_001])


@pytest.mark.slow
@pytest.mark.distributed([1, 2, 5, 9])
@on("shm", "gloo")
@given(ACCEL_CPU_CHUNK_BYTES="2048")
def test_around_the_edges_of_chunks(rank):
    check_sizes(rank, [1, 48, 57, 256, 257, 513])


@pytest.mark.distributed(3)
def test_the_default_reducer(rank, transport):
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.int32):
        with torch.device("cpu"):
            wholes = reference.random_tensors(1, 3, 3000, dtype)
        for op in reference.OPS:
            mine = accel.reduce_scatter(on_device(wholes[rank]), op)
            with torch.device("cpu"):
                reference.assert_within_rounding(mine, [w.view(3, -1)[rank] for w in wholes], op)
    names = ("reduce_scatter", "all_gather", "broadcast")
    usual = {"npu-double": "hccl", "gpu-double": "hccl"}.get(transport, transport)
    assert {accel.explain(torch.ones(3), collective=name).reducer for name in names} == {usual}


@pytest.mark.distributed(2)
def test_shapes_and_strides(rank):
    matrices = [torch.arange(24.0).view(6, 4) * (r + 1) for r in range(2)]
    mine = matrices[rank] if rank else matrices[rank].t().contiguous().t()
    assert torch.equal(accel.all_gather(mine), torch.cat(matrices))
    assert torch.equal(accel.reduce_scatter(mine), sum(matrices)[3 * rank : 3 * rank + 3])
    assert accel.all_gather(torch.tensor(rank + 5)).tolist() == [5, 6]
    assert accel.all_gather(torch.ones(1, 0, 2)).shape == (2, 0, 2)
    assert accel.reduce_scatter(torch.ones(4, 0)).shape == (2, 0)

    target = mine.clone()
    version = target._version
    accel.broadcast_(target[:, 1], group_src=1)
    right = matrices[rank].clone()
    right[:, 1] = matrices[1][:, 1]
    assert torch.equal(target, right)
    assert (target._version > version) == (rank == 0)
    # The source is only read, so it may be any view.
    filled = torch.zeros(3) if rank else torch.tensor([7.0]).expand(3)
    assert accel.broadcast_(filled).tolist() == [7] * 3


@pytest.mark.distributed(2)
def test_arrays(rank):
    array = (np.arange(4) + rank).astype(">i2")
    whole, scattered = accel.all_gather(array), accel.reduce_scatter(array, "mean")
    assert (whole.dtype, whole.tolist()) == (array.dtype, [0, 1, 2, 3, 1, 2, 3, 4])
    assert scattered.tolist() == [0.5 + 2 * rank, 1.5 + 2 * rank]
    assert accel.broadcast_(array[::2], group_src=1).base is array
    assert array.tolist() == [1, 1 + rank, 3, 3 + rank]


@pytest.mark.distributed(3)
def test_ranks_are_those_of_the_group(rank):
    group = dist.new_group([0, 2])
    if rank != 1:
        check_all(rank // 2, 1, 50, torch.float32, group=group)
        accel.barrier(group)
    accel.destroy_group(group)


@pytest.mark.distributed(3)
def test_nobody_leaves_a_barrier_before_all_have_come(rank):
    time.sleep(0.2 * (rank == 1))
    arrived = time.monotonic()
    accel.barrier()
    left = time.monotonic()
    assert max(gathered(arrived)) <= left


def test_a_process_with_no_group_is_a_world_of_one():
    values = torch.arange(4.0)
    for result in (accel.all_gather(values), accel.reduce_scatter(values, "mean")):
        assert torch.equal(result, values)
        assert result.data_ptr() != values.data_ptr()
    assert accel.broadcast_(values) is values
    assert accel.barrier() is None
    assert accel.all_reduce({"n": 2}, async_op=True).get_future().value() == {"n": 2}


def differentiate(rank):
    """Checks each collective's first and second derivatives against a single-process version."""
    size = dist.get_world_size()
    xs, ws = ([torch.randn(6, 2, generator=torch.Generator().manual_seed(seed + r), device="cpu")
               for r in range(size)] for seed in (0, 9))  # fmt: skip
    cases = {
        accel.all_reduce: lambda r, xs: sum(xs),
        lambda x: accel.all_reduce({"x": [x]}, "mean")["x"][0]: lambda r, xs: sum(xs) / size,
        accel.all_gather: lambda r, xs: torch.cat(xs),
        lambda x: accel.all_gather(x.sum()): lambda r, xs: torch.stack([x.sum() for x in xs]),
        accel.reduce_scatter: lambda r, xs: sum(xs).chunk(size)[r],
        lambda x: accel.reduce_scatter(x, "mean"): lambda r, xs: sum(xs).chunk(size)[r] / size,
        lambda x: accel.all_gather(x, async_op=True).result(): lambda r, xs: torch.cat(xs),
    }

    def loss(y, r):
        weights = ws[r].flatten().repeat(size)[: y.numel()].view(y.shape)
        return (y * y * weights.to(y.device)).sum()

    for ours, alone in cases.items():
        # The reference computes the sum of all ranks' losses locally, and differentiates it twice.
        leaves = [x.clone().requires_grad_() for x in xs]
        total = sum(loss(alone(r, leaves), r) for r in range(size))
        firsts = torch.autograd.grad(total, leaves, create_graph=True)
        second = torch.autograd.grad(sum((g * g).sum() for g in firsts), leaves)[rank]

        x = on_device(xs[rank]).clone().requires_grad_()
        (first,) = torch.autograd.grad(loss(ours(x), rank), x, create_graph=True)
        torch.testing.assert_close(first.cpu(), firsts[rank], rtol=1e-4, atol=1e-4)
        (again,) = torch.autograd.grad((first * first).sum(), x)
        torch.testing.assert_close(again.cpu(), second, rtol=1e-4, atol=1e-3)

    # Each rank's loss depends on a different key of the dict.
    nest = {key: torch.ones(2, requires_grad=True) for key in range(size)}
    (10**rank * accel.all_reduce(nest)[rank]).sum().backward()
    assert [leaf.grad.tolist() for leaf in nest.values()] == [[10**key] * 2 for key in nest]

    with pytest.raises(accel.AccelError, match="reduce_scatter with MAX has no gradient"):
        accel.reduce_scatter(x, "max").sum().backward()


@pytest.mark.distributed(3)
def test_gradients_are_the_adjoints(rank):
    differentiate(rank)


@pytest.mark.distributed(2)
def test_dicts_are_reduced_by_key(rank):
    items = [("loss", torch.tensor(rank + 1.0)), (3, rank), ((1, "a"), {"n": [0.5, np.ones(2)]})]
    metrics = collections.defaultdict(list, items[::-1] if rank else items)
    if rank:
        metrics[np.str_("loss")] = metrics.pop("loss")
    result = accel.all_reduce(metrics)
    assert (type(result), result.default_factory) == (collections.defaultdict, list)
    assert list(result) == list(metrics)
    assert (result["loss"].item(), result[3], metrics[3]) == (3, 1, rank)
    assert result[1, "a"]["n"][0] == 1
    assert result[1, "a"]["n"][1].tolist() == [2, 2]
    assert accel.all_reduce({}) == {}


def reduce_many(rank, op):
    """All-reduces many tensors and two numbers as one list. Returns the count of reducer calls."""
    kinds = [torch.float32, torch.bfloat16, torch.int8, torch.complex64, torch.bool]
    sizes = [*range(100), coalescing.SMALL_BYTES]
    with torch.device("cpu"):
        by_leaf = [reference.random_tensors(i, 3, n, kinds[i % 5]) for i, n in enumerate(sizes)]
    mine = [on_device(tensors[rank]) for tensors in by_leaf]
    mine[10] = mine[10].view(2, 5).t().contiguous().t()
    results, calls = patches.count_reducer_calls(
        lambda: accel.all_reduce([*mine, 1, 2.0], op, deterministic=True)
    )
    for result, tensors in zip(results[:-2], by_leaf, strict=True):
        reference.assert_same_bits(result.flatten(), reference.reduce(tensors, op))
        assert result.untyped_storage().nbytes() <= max(16, result.nbytes)
    assert results[10].shape == (2, 5)
    return calls


@pytest.mark.slow
@pytest.mark.distributed(3)
@pytest.mark.parametrize("op", ["sum", "mean"])
def test_small_tensors_share_calls(rank, op):
    # One call for the numbers, one per dtype for the small tensors, and one for the large tensor.
    assert reduce_many(rank, op) == 1 + 5 + 1


@pytest.mark.distributed(2)
def test_a_lossy_codec_does_not_mix_tensors(rank):
    values = [torch.arange(1.0, 11) * scale for scale in (1e6, 1e-6)]
    for result, value in zip(accel.all_reduce(values, codec="int8"), values, strict=True):
        torch.testing.assert_close(result, 2 * value, rtol=0.05, atol=0)
