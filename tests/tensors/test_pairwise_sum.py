"""Tests that `accel.pairwise_sum` adds local tensors in the order that the collectives use."""

import functools

import pytest
import torch

import accel
from accel.testing.conformance import reference


@pytest.mark.parametrize("dtype", reference.DTYPES, ids=str)
@pytest.mark.parametrize(("count", "numel"), [(1, 5), (5, 0), (6, 40_000), (11, 77)])
def test_pairwise_sum_equals_the_reference(dtype, count, numel):
    tensors = reference.random_tensors(count, count, numel, dtype)
    total = accel.pairwise_sum(iter(tensors))
    reference.assert_same_bits(total, reference.reduce(tensors))
    assert numel == 0 or total.data_ptr() != tensors[0].data_ptr()


def test_pairwise_sum_has_the_documented_order():
    x = [torch.randn(1000, generator=torch.Generator().manual_seed(i)) for i in range(8)]
    assert torch.equal(accel.pairwise_sum(x[:5]), ((x[0] + x[1]) + (x[2] + x[3])) + x[4])
    assert torch.equal(accel.pairwise_sum(x[:6]), ((x[0] + x[1]) + (x[2] + x[3])) + (x[4] + x[5]))
    assert not torch.equal(accel.pairwise_sum(x), functools.reduce(torch.add, x))
    halves = [accel.pairwise_sum(x[:4]), accel.pairwise_sum(x[4:])]
    assert torch.equal(accel.pairwise_sum(halves), accel.pairwise_sum(x))


def test_pairwise_sum_is_differentiable():
    tensors = [torch.randn(2, 3, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    assert torch.autograd.gradcheck(lambda *parts: accel.pairwise_sum(parts), tensors)


@pytest.mark.parametrize(
    ("tensors", "error", "message"),
    [
        ([], ValueError, "at least one"),
        ([torch.ones(2), 1.0], TypeError, "item 1 is float"),
        ([torch.ones(2), torch.ones(1)], ValueError, "tensor 1 has shape"),
        ([torch.ones(2), torch.ones(2).half()], ValueError, "tensor 1 has dtype torch.float16"),
    ],
)
def test_pairwise_sum_refuses_bad_input(tensors, error, message):
    with pytest.raises(error, match=message):
        accel.pairwise_sum(tensors)
