"""Tests that every instruction set's kernels, and the torch fallback, give the reference's bits."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import accel
from accel.backends.cpu import _native
from accel.backends.cpu.kernels import native
from accel.testing.conformance import reference

# None is the torch fallback.
IMPLEMENTATIONS = [*_native.instruction_sets(), None]


def check_everywhere(parts, op):
    """Checks that all IMPLEMENTATIONS reduce `parts` to the same, correct bits."""
    expected = reference.reduce(parts, op)
    results = set()
    for instruction_set in IMPLEMENTATIONS:
        out = torch.empty_like(parts[0])
        native.reduce_with(instruction_set)(accel.ReduceOp(op), parts, out)
        reference.assert_same_bits(out, expected)
        results.add(reference.raw(out))
    assert len(results) == 1, "NaN payloads differ"


def test_the_portable_kernels_are_always_there():
    assert _native.instruction_sets()[-1] == "portable"


@pytest.mark.slow
@settings(max_examples=1000)
@given(
    dtype=st.sampled_from(reference.FLOATS + reference.INTEGERS),
    op=st.sampled_from(reference.OPS),
    size=st.integers(1, 40),
    numel=st.integers(1, 400),
    seed=st.integers(0, 2**32),
)
def test_random_values(dtype, op, size, numel, seed):
    op = "sum" if op == "mean" and not dtype.is_floating_point else op
    check_everywhere(reference.random_tensors(seed, size, numel, dtype), op)


@pytest.mark.parametrize("op", reference.OPS)
@pytest.mark.parametrize("dtype", reference.FLOAT8, ids=str)
def test_every_pair_of_float8_values(dtype, op):
    codes = torch.arange(256).to(torch.uint8)
    pairs = [codes.repeat(256).view(dtype), codes.repeat_interleave(256).view(dtype)]
    check_everywhere(pairs, op)
    check_everywhere([*pairs, reference.random_tensor(0, 0, 65536, dtype)], op)


@pytest.mark.parametrize("op", reference.OPS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value(dtype, op):
    codes = torch.arange(65536).to(torch.int16)
    for shift in (0, 1, 3, 1024, 11 * 1024, 32768, 32769):
        check_everywhere([codes.view(dtype), codes.roll(shift).view(dtype)], op)
    check_everywhere([codes.roll(shift).view(dtype) for shift in (0, 5, 777)], op)
