"""Tests that a vendor's reducer, listed first, is always asked and keeps the fast path working."""

import sys

import pytest
import torch
import torch.distributed as dist

import accel
from accel.backends.cpu import CpuPlatform
from accel.testing.conformance import reference

pytestmark = pytest.mark.distributed(2, init=False)


class Yours(accel.Reducer):
    """Accepts calls of `wanted` elements. It moves them with gloo, and records what it is asked."""

    name = "yours"

    def __init__(self):
        self.wanted, self.asked, self.ran = None, [], []

    def declines(self, call):
        self.asked.append(call)
        return None if call.numel == self.wanted else "not its size"

    def all_reduce(self, call, source, out):
        assert (source.ndim, source.is_contiguous(), source.requires_grad) == (1, True, False)
        self.ran.append(call)
        dist.all_reduce(out.copy_(source))

    def all_gather(self, call, source, out):
        self.ran.append(call)
        dist.all_gather(list(out.chunk(2)), source)


def start(base, collectives=("all_reduce",)):
    """Initialises accel with `Yours` before `base`'s reducers. Returns (that reducer, the rank)."""
    yours = Yours()
    yours.collectives = collectives

    class Platform(base):
        name, device_type, dist_backend = "vendor", "cpu", "gloo"

        def unusable_reason(self):
            return None

        def select_backend(self):
            return "gloo"

        def reducers(self, group):
            return [yours, *super().reducers(group)]

    accel.register_platform("vendor", Platform)
    return yours, accel.init().rank


def data(*shape):
    return [torch.randn(shape, generator=torch.Generator().manual_seed(rank)) for rank in range(2)]


def files_entered(call):
    """Returns the result of `call`, and the file names of the Python functions that it entered."""
    files = []
    sys.setprofile(lambda frame, event, _: event == "call" and files.append(frame.f_code))
    try:
        result = call()
    finally:
        sys.setprofile(None)
    return result, {code.co_filename.rpartition("/")[2] for code in files}


on_both = pytest.mark.parametrize("base", [CpuPlatform, accel.Platform])


@on_both
@pytest.mark.parametrize("accepts", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_plain_call_skips_the_general_path(accel_ctx, base, accepts, in_place):
    yours, rank = start(base)
    yours.wanted = 12 if accepts else None
    tensors = data(3, 4)
    mine = tensors[rank].clone()
    reduce = accel.all_reduce_ if in_place else accel.all_reduce

    result, files = files_entered(lambda: reduce(mine))

    reference.assert_same_bits(result, tensors[0] + tensors[1])
    assert not files & {"plans.py", "dispatch.py"}
    assert (len(yours.asked), len(yours.ran)) == (1, accepts)
    assert (result is mine, mine._version > 0) == (in_place, in_place)
    assert in_place or torch.equal(mine, tensors[rank])


@on_both
def test_it_is_asked_each_time_and_may_change_its_mind(accel_ctx, base):
    yours, rank = start(base)
    tensors = data(5)
    for yours.wanted in (None, 5, 5, None, 5):
        reference.assert_same_bits(accel.all_reduce(tensors[rank]), tensors[0] + tensors[1])
    assert (len(yours.asked), len(yours.ran)) == (5, 3)


@on_both
@pytest.mark.parametrize("dtype", [torch.float16, torch.int32, torch.bool, torch.complex64])
def test_both_paths_offer_the_same_call(accel_ctx, base, dtype):
    yours, _ = start(base)
    dense = torch.ones(6, dtype=dtype)
    for op in ("sum", "mean"):
        for deterministic in (None, False, True):
            offered = []
            for tensor in (dense, dense.repeat(2)[::2]):
                yours.asked.clear()
                accel.all_reduce(tensor, op, deterministic=deterministic)
                offered.append(set(yours.asked))
            assert offered[0] == offered[1]
            assert [type(call) for call in offered[0]] == [accel.Call]


@on_both
def test_ranks_on_different_paths_meet_in_the_same_reducer(accel_ctx, base):
    yours, rank = start(base)
    tensors = data(4, 2)
    mine = tensors[rank].t().contiguous().t() if rank else tensors[rank]
    for yours.wanted in (None, 8):
        reference.assert_same_bits(accel.all_reduce(mine), tensors[0] + tensors[1])
    assert len(yours.ran) == 1


def test_a_gradient_still_flows_through_it(accel_ctx):
    yours, rank = start(CpuPlatform)
    yours.wanted, weights = 3, data(3)
    leaf = torch.ones(3, requires_grad=True)
    (accel.all_reduce(leaf) * weights[rank]).sum().backward()
    reference.assert_same_bits(leaf.grad, weights[0] + weights[1])
    assert len(yours.ran) == 2


@pytest.mark.parametrize("gathers", [False, True])
def test_another_collective_passes_it_only_if_it_does_not_implement_that(accel_ctx, gathers):
    yours, rank = start(CpuPlatform, ("all_reduce", "all_gather")[: 1 + gathers])
    tensors = data(3)
    yours.wanted = tensors[0].nbytes
    result, files = files_entered(lambda: accel.all_gather(tensors[rank]))
    assert torch.equal(result, torch.cat(tensors))
    assert (len(yours.ran), "plans.py" in files) == (gathers, gathers)


def test_a_failed_group_is_not_offered_to_it(accel_ctx):
    yours, _ = start(CpuPlatform)
    yours.wanted = 3
    group = dist.new_group()
    accel.all_reduce(torch.ones(1), group=group)
    accel.destroy_group(group)
    with pytest.raises(accel.AccelError, match="destroyed"):
        accel.all_reduce(torch.ones(3), group=group)
    assert yours.ran == []
