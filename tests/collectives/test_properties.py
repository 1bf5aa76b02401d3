"""Tests all-reduce with random dtypes, ops, shapes and memory layouts.

The chunks are made small, so that even small tensors span several of them.
"""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import accel
from accel.testing.conformance import reference
from support import patches
from support.accelerators import needs_gpu
from support.ranks import Ranks

pytestmark = pytest.mark.slow

LAYOUTS = ["dense", "offset", "every_other", "permuted", "padded", "unaligned", "lazy"]


#: Each entry is (transport, world size, chunk size in bytes).
ON_CPU = [
    (transport, *shape)
    for transport in ("shm", "gloo")
    for shape in ((2, 256), (3, 1000), (5, 24_000))
]
ON_DOUBLES = [("npu-double", 3, 1000), ("gpu-double", 4, 1000)]
ON_GPU = [
    pytest.param(("nccl", *shape), marks=needs_gpu)
    for shape in ((2, 24_000), (3, 4000), (4, 24_000))
]


@pytest.fixture(scope="module", params=[*ON_CPU, *ON_DOUBLES, *ON_GPU], ids=str)
def ranks(request):
    transport, size, chunk_bytes = request.param
    with Ranks(size, transport, env={"ACCEL_CPU_CHUNK_BYTES": str(chunk_bytes)}) as ranks:
        ranks.run(shrink_gpu_pieces, chunk_bytes)
        yield ranks


def shrink_gpu_pieces(rank, chunk_bytes):
    patches.shrink_ordered_chunks(chunk_bytes)


def lay_out(values, layout):
    """Copies `values` into a view with the given layout, on the default device.

    Returns the view, and the whole buffer that contains it, as bytes.
    """
    shape, dtype = values.shape, values.dtype
    count = math.prod(n + 2 for n in shape) * 2 + 3
    memory = torch.ones((count + 1) * dtype.itemsize, dtype=torch.uint8)
    base = memory.view(dtype)
    # torch requires complex values to be aligned, and an accelerator requires that of all values.
    if layout == "unaligned" and memory.is_cpu and not dtype.is_complex:
        base = torch.frombuffer(memory.numpy(), dtype=dtype, offset=1, count=count)
    numel = values.numel()
    if layout == "every_other":
        view = base[: 2 * numel : 2].view(shape)
    elif layout == "permuted":
        view = base[:numel].view(shape[::-1]).permute(list(reversed(range(len(shape)))))
    elif layout == "padded":
        outer = [n + 2 for n in shape]
        view = base[: math.prod(outer)].view(outer)[tuple(slice(1, -1) for _ in shape)]
    else:
        start = 3 if layout == "offset" else 0
        view = base[start : start + numel].view(shape)
    if layout == "lazy" and dtype in (torch.complex64, torch.complex128):
        view = view.conj()
    if layout == "lazy" and dtype in (torch.float32, torch.float64):
        view = torch._neg_view(view)
    return view.copy_(values), memory


def reduce_and_compare(rank, size, dtype, op, shape, layouts, in_place, deterministic, seed):
    """Checks one all-reduce. Returns a set with the result's bytes, if all ranks' must be equal."""
    tensors = [t.view(shape) for t in reference.random_tensors(seed, size, math.prod(shape), dtype)]
    expected = reference.reduce(tensors, op)
    view, memory = lay_out(tensors[rank], layouts[rank])
    before = memory.clone()
    if in_place and expected.dtype == dtype:
        assert accel.all_reduce_(view, op, deterministic=deterministic) is view
        result = torch.empty(shape, dtype=dtype, device="cpu").copy_(view)
        view.copy_(tensors[rank])
    else:
        result = accel.all_reduce(view, op, deterministic=deterministic)
        assert result.device == view.device
    assert torch.equal(memory, before), "something outside the view, or the input, was written"
    if deterministic or view.is_cpu:
        reference.assert_same_bits(result, expected)
    else:
        reference.assert_within_rounding(result, tensors, op)
    # Writing through a lazily negated view negates each value, and a device may then change the
    # payload of a NaN.
    keeps_payloads = view.is_cpu or not (in_place and layouts[rank] == "lazy")
    return {reference.raw(result)} if keeps_payloads else set()


@settings(max_examples=300)
@given(data=st.data())
def test_any_call_equals_the_reference(ranks, data):
    dtype = data.draw(st.sampled_from(reference.DTYPES))
    op = data.draw(st.sampled_from(reference.ops_for(dtype)))
    near_a_border = st.builds(
        lambda lines, off: [max(0, lines * ranks.size * 64 // dtype.itemsize + off)],
        st.sampled_from([1, 2, 3, 5, 10, 15, 75, 150]),
        st.integers(-2, 2),
    )
    shape = data.draw(near_a_border | st.lists(st.integers(0, 14), max_size=3))
    layouts = data.draw(st.tuples(*[st.sampled_from(LAYOUTS)] * ranks.size))
    in_place, seed = data.draw(st.booleans()), data.draw(st.integers(0, 2**32))
    call = dtype, op, shape, layouts, in_place, data.draw(st.sampled_from([None, True]))
    results = ranks.run(reduce_and_compare, ranks.size, *call, seed)
    assert len(set().union(*results)) <= 1
