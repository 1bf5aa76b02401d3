"""The numeric promise, against a reference that shares no code with accel."""

import math

import pytest
import torch

import accel

from . import reference
from .trials import Trial, cases

pytestmark = pytest.mark.distributed


@pytest.mark.parametrize("op", reference.OPS)
def test_the_canonical_bits(trial: Trial, op: str) -> None:
    """On data with subnormals, infinities, NaN and both zeros."""
    # The CPU keeps the promise without being asked.
    asked = None if accel.current_platform() is accel.get_platform("cpu") else True
    for seed, dtype, numel in cases(op):
        tensors, mine = trial.data(seed, numel, dtype)
        trial.note(mine, op=op, deterministic=asked)
        result = trial.keep(accel.all_reduce(mine, op, deterministic=asked))
        reference.assert_same_bits(result, right := reference.reduce(tensors, op))
        if right.dtype == dtype:
            reference.assert_same_bits(accel.all_reduce_(mine, op, deterministic=asked), right)
    trial.assert_ranks_agree()


@pytest.mark.parametrize("op", reference.OPS)
def test_reduce_scatter_has_the_same_bits(trial: Trial, op: str) -> None:
    for seed, dtype in enumerate(reference.FLOATS):
        tensors, mine = trial.data(seed, 3001 * trial.size, dtype)
        trial.note(mine, op=op, deterministic=True, collective="reduce_scatter")
        right = reference.reduce(tensors, op).chunk(trial.size)[trial.rank]
        reference.assert_same_bits(accel.reduce_scatter(mine, op, deterministic=True), right)


def test_size_offset_and_strides_do_not_matter(trial: Trial) -> None:
    tensors, mine = trial.data(0, 300_007, torch.float32)
    right = reference.reduce(tensors)
    for part in (slice(None), slice(1, 2), slice(3, 4099), slice(5, None, 3)):
        # Ranks differ in their layout, too.
        values = mine[part] if trial.rank % 2 else mine[part].clone()
        trial.note(values, deterministic=True)
        reference.assert_same_bits(accel.all_reduce(values, deterministic=True), right[part])


def test_torchs_deterministic_mode_asks_for_it(trial: Trial) -> None:
    tensors, mine = trial.data(0, 5003, torch.bfloat16)
    torch.set_deterministic_debug_mode("error")
    trial.note(mine)
    reference.assert_same_bits(accel.all_reduce(mine), reference.reduce(tensors))


def test_a_float16_mean_neither_overflows_nor_underflows(trial: Trial) -> None:
    values = torch.tensor([60000, 2**-24], dtype=torch.float16)
    trial.note(mine := values.to(trial.device), op="mean")
    reference.assert_same_bits(accel.all_reduce(mine, "mean"), values)


@pytest.mark.parametrize("op", ["max", "min"])
def test_nan_and_zeros_on_each_rank_in_turn(trial: Trial, op: str) -> None:
    odd, usual = (0.0, -0.0) if op == "max" else (-0.0, 0.0)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        values = torch.full((2, trial.size), usual, dtype=dtype)
        values[0, trial.rank], values[1, trial.rank] = math.nan, odd
        trial.note(mine := values.to(trial.device), op=op)
        right = torch.tensor([[math.nan] * trial.size, [odd] * trial.size], dtype=dtype)
        reference.assert_same_bits(accel.all_reduce(mine, op), right)
