"""Checks every collective with default options, under which it may use the vendor's library."""

import time
from typing import Any

import pytest
import torch
import torch.distributed as dist

import accel

from . import reference, reference_codecs
from .helpers import Check, assert_repeats, cases

pytestmark = pytest.mark.distributed


@pytest.mark.parametrize("op", reference.OPS)
def test_all_reduce(check: Check, op: str) -> None:
    for seed, dtype, numel in cases(op):
        tensors, mine = check.data(seed, numel, dtype)
        check.record_reducer(mine, op=op)
        result = check.hash_result(accel.all_reduce(mine, op))
        assert result.device == mine.device
        reference.assert_within_rounding(result, tensors, op)
        reference.assert_same_bits(mine, tensors[check.rank])
    check.assert_ranks_agree()


@pytest.mark.parametrize("op", reference.OPS)
def test_all_reduce_in_place(check: Check, op: str) -> None:
    for dtype in (torch.float32, torch.float16):
        for part in (slice(None), slice(3, None), slice(1, None, 2)):
            tensors, mine = check.data(0, 2001, dtype)
            check.record_reducer(view := mine[part], op=op)
            assert accel.all_reduce_(view, op) is view
            reference.assert_within_rounding(view, [tensor[part] for tensor in tensors], op)
            tensors[check.rank][part] = view.cpu()
            reference.assert_same_bits(mine, tensors[check.rank])  # nothing else was written


@pytest.mark.parametrize("op", reference.OPS)
def test_reduce_scatter(check: Check, op: str) -> None:
    for seed, dtype, numel in cases(op):
        rows = -(-numel // check.size)
        tensors, mine = check.data(seed, rows * check.size, dtype)
        check.record_reducer(mine, op=op, collective="reduce_scatter")
        parts = [tensor[check.rank * rows :][:rows] for tensor in tensors]
        reference.assert_within_rounding(accel.reduce_scatter(mine, op), parts, op)
        reference.assert_same_bits(mine, tensors[check.rank])


def test_all_gather(check: Check) -> None:
    for seed, dtype, numel in cases("sum"):
        tensors, mine = check.data(seed, numel, dtype)
        check.record_reducer(mine, collective="all_gather")
        result = accel.all_gather(mine)
        assert (result.dtype, result.shape) == (dtype, (numel * check.size,))
        is_right = reference.raw(result) == b"".join(map(reference.raw, tensors))
        assert is_right, f"{numel} values of {dtype}"


def test_broadcast(check: Check) -> None:
    for turn, (seed, dtype, numel) in enumerate(cases("sum")):
        tensors, mine = check.data(seed, numel, dtype)
        check.record_reducer(mine, collective="broadcast")
        accel.broadcast_(mine, group_src=turn % check.size)
        reference.assert_same_bits(mine, tensors[turn % check.size])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_large_tensors(check: Check, dtype: str) -> None:
    """Checks tensors of millions of elements, which reducers split into chunks.

    The float32 tensor, 68 MB, is larger than a DDP bucket and than any reducer's chunk.
    """
    # Small whole numbers, which sum exactly in any order.
    generator = torch.Generator().manual_seed(0)
    numbers = torch.randint(8, (check.size, 4099), generator=generator)
    periods = list(numbers.to(getattr(torch, dtype)))
    rows = (17_000_000 if dtype == "float32" else 3_000_000) // check.size
    part = check.repeated(periods[check.rank], rows)
    whole = part.repeat(check.size)
    for op, exact in (("sum", False), ("sum", True), ("max", False)):
        right, what = reference.reduce(periods, op), f"{op} with deterministic={exact}"
        check.record_reducer(whole, op=op, deterministic=exact)
        assert_repeats(accel.all_reduce_(whole.clone(), op, deterministic=exact), right, what)
        assert_repeats(accel.reduce_scatter(whole, op, deterministic=exact), right, what)
    for period, gathered in zip(periods, accel.all_gather(part).chunk(check.size), strict=True):
        assert_repeats(gathered, period, "all_gather")
    assert_repeats(accel.broadcast_(whole, group_src=check.size - 1), periods[-1], "broadcast")


def test_barrier(check: Check) -> None:
    time.sleep(0.1 * (check.rank == check.size - 1))
    arrived = time.monotonic()
    accel.barrier()
    assert accel.all_reduce(arrived, "max") <= accel.all_reduce(time.monotonic(), "min")


def test_asynchronous_calls_keep_their_order(check: Check) -> None:
    for turn in range(5):
        places = torch.arange(20_000 * check.size) % 7
        tensors = [(places + rank + turn).float() for rank in range(check.size)]
        total, mine = reference.reduce(tensors), tensors[check.rank].to(check.device, copy=True)
        check.record_reducer(mine)
        first = accel.all_reduce_(mine, async_op=True)
        scattered: Any = accel.reduce_scatter(mine, async_op=True)
        gathered: Any = accel.all_gather(mine, async_op=True)
        reference.assert_same_bits(accel.all_reduce(mine), total * check.size)
        first.wait()
        right = total.chunk(check.size)[check.rank] * check.size
        reference.assert_same_bits(scattered.result(), right)
        reference.assert_same_bits(gathered.result(), total.repeat(check.size))


def test_a_subgroup(check: Check) -> None:
    members = sorted({*range(0, check.size, 2), check.size - 1})
    group = dist.new_group(members)
    if check.rank in members:
        tensors, mine = check.data(0, 1000 * len(members), torch.float32)
        tensors, place = [tensors[rank] for rank in members], members.index(check.rank)
        check.record_reducer(mine, group=group)
        reference.assert_within_rounding(accel.all_reduce(mine, "mean", group), tensors, "mean")
        parts = [tensor.split(1000)[place] for tensor in tensors]
        reference.assert_within_rounding(accel.reduce_scatter(mine, "mean", group), parts, "mean")
        reference.assert_same_bits(accel.all_gather(mine, group), torch.cat(tensors))
        accel.broadcast_(mine, group_src=len(members) - 1, group=group)
        reference.assert_same_bits(mine, tensors[-1])
    accel.destroy_group(group)


def test_a_stateless_group(check: Check) -> None:
    port = accel.all_reduce(0 if check.rank else accel.find_available_port(), "max")
    group = accel.stateless_group("localhost", port, check.rank, check.size, dist.get_backend())
    tensors, mine = check.data(0, 5000, torch.float32)
    check.record_reducer(mine, group=group)
    reference.assert_within_rounding(accel.all_reduce(mine, group=group), tensors, "sum")
    accel.destroy_group(group)


def test_numbers_and_tensors_in_a_dict(check: Check) -> None:
    tensors, mine = check.data(0, 100, torch.float32)
    items = [("device", mine), ("cpu", tensors[check.rank]), ("count", 2**53 + check.rank)]
    result: Any = accel.all_reduce(dict(items[::-1] if check.rank % 2 else items))
    assert result["count"] == sum(2**53 + rank for rank in range(check.size))
    for key in ("device", "cpu"):
        reference.assert_within_rounding(result[key], tensors, "sum")


def test_gradients(check: Check) -> None:
    size, weights = check.size, sum(range(1, check.size + 1))
    for collective, right in (
        (accel.all_reduce, [weights] * size),
        (accel.all_gather, [weights] * size),
        (accel.reduce_scatter, list(range(1, size + 1))),
    ):
        x = torch.ones(size).to(check.device).requires_grad_()
        (gradient,) = torch.autograd.grad(collective(x).sum() * (check.rank + 1), x)
        assert gradient.cpu().tolist() == right, collective


@pytest.mark.parametrize("codec", reference_codecs.BITS)
def test_a_lossy_codec_keeps_its_bound(check: Check, codec: str) -> None:
    check.skip_if_kernels_share_a_device()
    tensors = reference_codecs.gaussians(0, check.size, 64 * 257, torch.bfloat16)
    mine = tensors[check.rank].to(check.device)
    check.record_reducer(mine, codec=codec)
    result = check.hash_result(accel.all_reduce(mine, codec=codec)).cpu()
    errors = (result.float() - torch.stack(tensors).float().sum(0)).abs()
    assert (errors <= reference_codecs.bound(tensors, codec)).all()
    check.assert_ranks_agree()
