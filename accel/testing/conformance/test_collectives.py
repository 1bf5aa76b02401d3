"""Every collective on the route that a plain call takes, which may be the vendor's library."""

import time
from typing import Any

import pytest
import torch
import torch.distributed as dist

import accel

from . import reference, reference_codecs
from .trials import Trial, assert_repeats, cases

pytestmark = pytest.mark.distributed


@pytest.mark.parametrize("op", reference.OPS)
def test_all_reduce(trial: Trial, op: str) -> None:
    for seed, dtype, numel in cases(op):
        tensors, mine = trial.data(seed, numel, dtype)
        trial.note(mine, op=op)
        result = trial.keep(accel.all_reduce(mine, op))
        assert result.device == mine.device
        reference.assert_within_rounding(result, tensors, op)
        reference.assert_same_bits(mine, tensors[trial.rank])
    trial.assert_ranks_agree()


@pytest.mark.parametrize("op", reference.OPS)
def test_all_reduce_in_place(trial: Trial, op: str) -> None:
    for dtype in (torch.float32, torch.float16):
        for part in (slice(None), slice(3, None), slice(1, None, 2)):
            tensors, mine = trial.data(0, 2001, dtype)
            trial.note(view := mine[part], op=op)
            assert accel.all_reduce_(view, op) is view
            reference.assert_within_rounding(view, [tensor[part] for tensor in tensors], op)
            tensors[trial.rank][part] = view.cpu()
            reference.assert_same_bits(mine, tensors[trial.rank])  # nothing else was written


@pytest.mark.parametrize("op", reference.OPS)
def test_reduce_scatter(trial: Trial, op: str) -> None:
    for seed, dtype, numel in cases(op):
        rows = -(-numel // trial.size)
        tensors, mine = trial.data(seed, rows * trial.size, dtype)
        trial.note(mine, op=op, collective="reduce_scatter")
        parts = [tensor[trial.rank * rows :][:rows] for tensor in tensors]
        reference.assert_within_rounding(accel.reduce_scatter(mine, op), parts, op)
        reference.assert_same_bits(mine, tensors[trial.rank])


def test_all_gather(trial: Trial) -> None:
    for seed, dtype, numel in cases("sum"):
        tensors, mine = trial.data(seed, numel, dtype)
        trial.note(mine, collective="all_gather")
        result = accel.all_gather(mine)
        assert (result.dtype, result.shape) == (dtype, (numel * trial.size,))
        is_right = reference.raw(result) == b"".join(map(reference.raw, tensors))
        assert is_right, f"{numel} values of {dtype}"


def test_broadcast(trial: Trial) -> None:
    for turn, (seed, dtype, numel) in enumerate(cases("sum")):
        tensors, mine = trial.data(seed, numel, dtype)
        trial.note(mine, collective="broadcast")
        accel.broadcast_(mine, group_src=turn % trial.size)
        reference.assert_same_bits(mine, tensors[turn % trial.size])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_large_tensors(trial: Trial, dtype: str) -> None:
    """Beyond DDP's buckets, and in float32 beyond every reducer's pieces."""
    # Small whole numbers, which sum exactly in any order.
    generator = torch.Generator().manual_seed(0)
    periods = list(
        torch.randint(8, (trial.size, 4099), generator=generator).to(getattr(torch, dtype))
    )
    rows = (17_000_000 if dtype == "float32" else 3_000_000) // trial.size
    part = trial.repeated(periods[trial.rank], rows)
    whole = part.repeat(trial.size)
    for op, exact in (("sum", False), ("sum", True), ("max", False)):
        right, what = reference.reduce(periods, op), f"{op} with deterministic={exact}"
        trial.note(whole, op=op, deterministic=exact)
        assert_repeats(accel.all_reduce_(whole.clone(), op, deterministic=exact), right, what)
        assert_repeats(accel.reduce_scatter(whole, op, deterministic=exact), right, what)
    for period, gathered in zip(periods, accel.all_gather(part).chunk(trial.size), strict=True):
        assert_repeats(gathered, period, "all_gather")
    assert_repeats(accel.broadcast_(whole, group_src=trial.size - 1), periods[-1], "broadcast")


def test_barrier(trial: Trial) -> None:
    time.sleep(0.1 * (trial.rank == trial.size - 1))
    arrived = time.monotonic()
    accel.barrier()
    assert accel.all_reduce(arrived, "max") <= accel.all_reduce(time.monotonic(), "min")


def test_asynchronous_calls_keep_their_order(trial: Trial) -> None:
    for turn in range(5):
        places = torch.arange(20_000 * trial.size) % 7
        tensors = [(places + rank + turn).float() for rank in range(trial.size)]
        total, mine = reference.reduce(tensors), tensors[trial.rank].to(trial.device, copy=True)
        trial.note(mine)
        first = accel.all_reduce_(mine, async_op=True)
        scattered: Any = accel.reduce_scatter(mine, async_op=True)
        gathered: Any = accel.all_gather(mine, async_op=True)
        reference.assert_same_bits(accel.all_reduce(mine), total * trial.size)
        first.wait()
        right = total.chunk(trial.size)[trial.rank] * trial.size
        reference.assert_same_bits(scattered.result(), right)
        reference.assert_same_bits(gathered.result(), total.repeat(trial.size))


def test_a_subgroup(trial: Trial) -> None:
    members = sorted({*range(0, trial.size, 2), trial.size - 1})
    group = dist.new_group(members)
    if trial.rank in members:
        tensors, mine = trial.data(0, 1000 * len(members), torch.float32)
        tensors, place = [tensors[rank] for rank in members], members.index(trial.rank)
        trial.note(mine, group=group)
        reference.assert_within_rounding(accel.all_reduce(mine, "mean", group), tensors, "mean")
        parts = [tensor.split(1000)[place] for tensor in tensors]
        reference.assert_within_rounding(accel.reduce_scatter(mine, "mean", group), parts, "mean")
        reference.assert_same_bits(accel.all_gather(mine, group), torch.cat(tensors))
        accel.broadcast_(mine, group_src=len(members) - 1, group=group)
        reference.assert_same_bits(mine, tensors[-1])
    accel.destroy_group(group)


def test_a_stateless_group(trial: Trial) -> None:
    port = accel.all_reduce(0 if trial.rank else accel.find_available_port(), "max")
    group = accel.stateless_group("localhost", port, trial.rank, trial.size, dist.get_backend())
    tensors, mine = trial.data(0, 5000, torch.float32)
    trial.note(mine, group=group)
    reference.assert_within_rounding(accel.all_reduce(mine, group=group), tensors, "sum")
    accel.destroy_group(group)


def test_numbers_and_tensors_in_a_dict(trial: Trial) -> None:
    tensors, mine = trial.data(0, 100, torch.float32)
    items = [("device", mine), ("cpu", tensors[trial.rank]), ("count", 2**53 + trial.rank)]
    result: Any = accel.all_reduce(dict(items[::-1] if trial.rank % 2 else items))
    assert result["count"] == sum(2**53 + rank for rank in range(trial.size))
    for key in ("device", "cpu"):
        reference.assert_within_rounding(result[key], tensors, "sum")


def test_gradients(trial: Trial) -> None:
    size, weights = trial.size, sum(range(1, trial.size + 1))
    for collective, right in (
        (accel.all_reduce, [weights] * size),
        (accel.all_gather, [weights] * size),
        (accel.reduce_scatter, list(range(1, size + 1))),
    ):
        x = torch.ones(size).to(trial.device).requires_grad_()
        (gradient,) = torch.autograd.grad(collective(x).sum() * (trial.rank + 1), x)
        assert gradient.cpu().tolist() == right, collective


@pytest.mark.parametrize("codec", reference_codecs.BITS)
def test_a_lossy_codec_keeps_its_bound(trial: Trial, codec: str) -> None:
    trial.skip_if_kernels_share_a_device()
    tensors = reference_codecs.gaussians(0, trial.size, 64 * 257, torch.bfloat16)
    mine = tensors[trial.rank].to(trial.device)
    trial.note(mine, codec=codec)
    result = trial.keep(accel.all_reduce(mine, codec=codec)).cpu()
    errors = (result.float() - torch.stack(tensors).float().sum(0)).abs()
    assert (errors <= reference_codecs.bound(tensors, codec)).all()
    trial.assert_ranks_agree()
