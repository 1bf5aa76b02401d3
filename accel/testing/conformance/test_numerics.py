"""Checks that deterministic reductions give exactly the bits that docs/numerics.md specifies."""

import math

import pytest
import torch

import accel

from . import reference
from .helpers import Check, cases

pytestmark = pytest.mark.distributed


@pytest.mark.parametrize("op", reference.OPS)
def test_the_canonical_bits(check: Check, op: str) -> None:
    """Compares all-reduce with the reference on data with subnormals, infinities, NaN and -0."""
    # The CPU must be deterministic by default, so do not pass `deterministic=True` there.
    asked = None if accel.current_platform() is accel.get_platform("cpu") else True
    for seed, dtype, numel in cases(op):
        tensors, mine = check.data(seed, numel, dtype)
        check.record_reducer(mine, op=op, deterministic=asked)
        result = check.hash_result(accel.all_reduce(mine, op, deterministic=asked))
        reference.assert_same_bits(result, right := reference.reduce(tensors, op))
        if right.dtype == dtype:
            reference.assert_same_bits(accel.all_reduce_(mine, op, deterministic=asked), right)
    check.assert_ranks_agree()


@pytest.mark.parametrize("op", reference.OPS)
def test_reduce_scatter_has_the_same_bits(check: Check, op: str) -> None:
    for seed, dtype in enumerate(reference.FLOATS):
        tensors, mine = check.data(seed, 3001 * check.size, dtype)
        check.record_reducer(mine, op=op, deterministic=True, collective="reduce_scatter")
        right = reference.reduce(tensors, op).chunk(check.size)[check.rank]
        reference.assert_same_bits(accel.reduce_scatter(mine, op, deterministic=True), right)


def test_size_offset_and_strides_do_not_matter(check: Check) -> None:
    tensors, mine = check.data(0, 300_007, torch.float32)
    right = reference.reduce(tensors)
    for part in (slice(None), slice(1, 2), slice(3, 4099), slice(5, None, 3)):
        # Odd ranks pass a view and even ranks a copy, so the layout also differs between ranks.
        values = mine[part] if check.rank % 2 else mine[part].clone()
        check.record_reducer(values, deterministic=True)
        reference.assert_same_bits(accel.all_reduce(values, deterministic=True), right[part])


def test_torchs_deterministic_mode_asks_for_it(check: Check) -> None:
    tensors, mine = check.data(0, 5003, torch.bfloat16)
    torch.set_deterministic_debug_mode("error")
    check.record_reducer(mine)
    reference.assert_same_bits(accel.all_reduce(mine), reference.reduce(tensors))


def test_a_float16_mean_neither_overflows_nor_underflows(check: Check) -> None:
    values = torch.tensor([60000, 2**-24], dtype=torch.float16)
    check.record_reducer(mine := values.to(check.device), op="mean")
    reference.assert_same_bits(accel.all_reduce(mine, "mean"), values)


@pytest.mark.parametrize("op", ["max", "min"])
def test_nan_and_zeros_on_each_rank_in_turn(check: Check, op: str) -> None:
    odd, usual = (0.0, -0.0) if op == "max" else (-0.0, 0.0)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        values = torch.full((2, check.size), usual, dtype=dtype)
        values[0, check.rank], values[1, check.rank] = math.nan, odd
        check.record_reducer(mine := values.to(check.device), op=op)
        right = torch.tensor([[math.nan] * check.size, [odd] * check.size], dtype=dtype)
        reference.assert_same_bits(accel.all_reduce(mine, op), right)
