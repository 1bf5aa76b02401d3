"""Tests all_reduce_rms_norm against a float64 reference that rounds at the same points."""

import itertools
import math
import os
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import accel
from accel.fusion import all_reduce_rms_norm, rms_norm_dispatch
from accel.tensors import dtypes
from accel.testing.conformance import reference
from support import interpreted, patches
from support.accelerators import NCCL, needs_gpu, needs_triton
from support.ranks import Ranks, assert_ranks_agree, on
from support.tensors import draw, here

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def right_norm(total, weight, eps, rounds_first):
    """Computes RMSNorm in float64. With `rounds_first`, it also rounds before the weight."""
    wide = total.double()
    normed = wide / (wide.square().mean(-1, keepdim=True) + eps).sqrt()
    if rounds_first:
        normed = normed.to(total.dtype).double()
    return (normed * weight.double()).to(total.dtype)


def assert_nearly_the_bits(found, right):
    """Asserts that `found` is within a few ulps, and that about 99% of 16-bit values are equal.

    Computing the norm's factor in float32 changes a 16-bit result only if that lies very near a
    rounding boundary. Getting `rounds_first` wrong would change a quarter of the results.
    """
    found, tiny = found.cpu(), torch.finfo(right.dtype).tiny
    steps = 8 if right.dtype is torch.float32 else 2
    torch.testing.assert_close(found, right, rtol=steps * torch.finfo(right.dtype).eps, atol=tiny)
    assert right.dtype is torch.float32 or (found != right).sum() <= 1 + right.numel() // 100


def check(shape, dtype, has_residual=True, rounds_first=False, float8=None, group=None):
    """Checks one all-reduce and norm, and its `float8` output if given. Returns (norm, sum).

    Each rank has its own residual and weight.
    """
    rank, size, eps = dist.get_rank(group), dist.get_world_size(group), 0.37
    xs = [t.to(dtype) for t in draw(shape[-1], *[shape] * size)]
    residual, weight = (t.to(dtype) for t in draw(rank + 100, shape, shape[-1:]))
    total = reference.reduce(xs) + residual if has_residual else reference.reduce(xs)
    given = here(xs[rank]), here(weight), eps, here(residual) if has_residual else None

    out, new = rms_norm_dispatch.perform(*given, None, None, rounds_first, group)
    reference.assert_same_bits(new, total)
    assert_nearly_the_bits(out, right_norm(total, weight, eps, rounds_first))
    assert torch.equal(given[0].cpu(), xs[rank])
    assert not has_residual or torch.equal(given[3].cpu(), residual)
    if float8 is not None:
        most = torch.finfo(float8).max
        scale = torch.tensor([1.7 / most], device="cpu")  # some values saturate
        narrow, new = rms_norm_dispatch.perform(*given, here(scale), float8, rounds_first, group)
        right = (out.cpu().float() / scale).clamp(-most, most).to(float8)
        assert narrow.dtype is float8
        assert reference.raw(narrow) == reference.raw(right)
        reference.assert_same_bits(new, total)
    return out, new


#: The reducer that fuses the norm, for each transport that has one.
FUSED_BY = {"shm": "shm", "nccl": "quick-reduce"}


@pytest.mark.distributed([2, 3])
@on("shm", "gloo", NCCL)
def test_every_dtype_rounding_and_float8(rank, transport):
    kinds = list(itertools.product(DTYPES, (True, False), (True, False)))
    shapes = itertools.cycle([(3, 4096), (2, 5, 577), (1,), (70, 64), (2, 1023)])
    with patches.counting_fused_calls() as counts:
        for kind, shape, float8 in zip(kinds, shapes, itertools.cycle(dtypes.FLOAT8), strict=False):
            check(shape, *kind, float8)
    assert counts == ({FUSED_BY[transport]: 2 * len(kinds)} if transport in FUSED_BY else {})


@pytest.mark.distributed(3)
@on("shm", NCCL)
def test_large_and_empty_tensors_are_not_fused(rank):
    torch.use_deterministic_algorithms(True)
    with patches.counting_fused_calls() as counts:
        for shape in ((300, 1024), (0, 8), (1, 70_000)):
            check(shape, torch.bfloat16, float8=torch.float8_e4m3fn)
    assert counts.total() == 0


@pytest.mark.distributed(2)
@on("shm")
def test_the_cpus_bits_depend_on_no_transport_instruction_set_or_chunk(rank):
    from accel.backends.cpu import _native

    results = []
    for name, value in (
        *(("ACCEL_CPU_ISA", isa) for isa in _native.instruction_sets()),
        ("ACCEL_CPU_CHUNK_BYTES", "9000"),  # two or four rows at a time
        ("ACCEL_CPU_CHUNK_BYTES", "64"),  # too small for even one row
        ("ACCEL_CPU_TRANSPORT", "gloo"),
    ):
        with mock.patch.dict(os.environ, {name: value}):
            group = dist.new_group()
            cases = zip(DTYPES * 4, sorted(dtypes.FLOAT8 * 3, key=str), strict=True)
            found = [check((7, 1001), d, True, False, narrow, group) for d, narrow in cases]
            results.append([reference.raw(out) for out, _ in found])
    assert [result == results[0] for result in results] == [True] * len(results)


@pytest.mark.distributed(3)
@on("shm")
def test_a_rank_with_a_view_meets_those_on_the_fast_path(rank):
    for rows, dtype in itertools.product((2, 300), DTYPES):
        x, residual, weight = (t.to(dtype) for t in draw(rank, (rows, 512), (rows, 512), (512,)))
        x[0, 3], residual[1, 5] = math.inf * (-1) ** rank, -math.nan
        right = all_reduce_rms_norm(x, weight, 1e-5, residual=residual)
        reference.assert_same_bits(right[1], accel.all_reduce(x) + residual)
        assert reference.raw(right[0][:2]) == reference.raw(torch.full_like(x[:2], math.nan))
        operands = [x, weight, residual]
        operands[rank] = torch.stack([operands[rank]] * 2, -1)[..., 0] if rank else x
        found = all_reduce_rms_norm(*operands[:2], 1e-5, residual=operands[2])
        assert list(map(reference.raw, found)) == list(map(reference.raw, right))


@pytest.mark.distributed(2)
@on("shm", "gloo", NCCL)
def test_the_public_call_with_views_special_values_and_default_float8(rank):
    x, weight = here(*draw(rank, (6, 4))).t(), here(*draw(9, (12,)))[::2]
    x[1, 2], x[2] = math.nan, 0
    total = accel.all_reduce(x)
    right = torch.nn.functional.rms_norm(total, [6], weight, 1e-5)
    found = all_reduce_rms_norm(x, weight, 1e-5)
    torch.testing.assert_close(found, (right, total), equal_nan=True)
    narrow, _ = all_reduce_rms_norm(x, weight, 1e-5, scale=1e-6)
    assert narrow.dtype is accel.current_platform().fp8_dtype()
    torch.testing.assert_close(narrow.float(), (right * 1e9).clamp(-448, 448), equal_nan=True)
    assert_ranks_agree(reference.raw(found[0]) + reference.raw(narrow))
    tiny, _ = all_reduce_rms_norm(torch.full_like(x, 2.0**-67), weight, 0)  # a subnormal square
    torch.testing.assert_close(tiny, weight.expand_as(x))


@pytest.mark.distributed(2)
@on("npu-double")
def test_ascend_uses_its_own_kernel(rank):
    from torch_npu import kernels

    kernels.normed.clear()
    for has_residual, rounds_first, dtype in itertools.product((0, 1), (False, True), DTYPES):
        check((3, 200), dtype, has_residual, rounds_first)
    assert kernels.normed == list(DTYPES) * 2


def block(x, weight, residual, scale=None):
    out, total = all_reduce_rms_norm(2 * x, weight, 1e-5, residual=residual, scale=scale)
    return out.float() + 1, total


def plain_block(x, weight, residual):
    total = accel.all_reduce(2 * x) + residual
    return torch.nn.functional.rms_norm(total, weight.shape, weight, 1e-5) + 1, total


@pytest.mark.slow
@pytest.mark.distributed(2)
@on("shm", NCCL)
def test_gradients_and_compiled_calls(rank):
    def with_gradients(function):
        operands = [here(t).requires_grad_() for t in draw(rank, (3, 8), (8,), (3, 8))]
        results = function(*operands)
        return results, torch.autograd.grad(results[0].sum() + results[1].prod(), operands)

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    for function in (block, compiled):
        torch.testing.assert_close(with_gradients(function), with_gradients(plain_block))
    with patches.counting_fused_calls() as counts:
        for rows, scale in ((3, None), (5, None), (5, 0.5), (4, torch.tensor(0.25))):
            operands = list(map(here, draw(rank, (rows, 8), (8,), (rows, 8))))
            torch.testing.assert_close(compiled(*operands, scale), block(*operands, scale))
    assert counts.total() == 8
    operands[1] = operands[1].half().requires_grad_()
    with pytest.raises(TypeError, match="weight is torch"):
        torch.compile(block, backend="aot_eager")(*operands)


BAD_CALLS = {
    "x must be a tensor": {"x": [1.0]},
    "not torch.int64": {"x": torch.ones(2, 3, dtype=torch.int64)},
    "needs values in a last dimension": {"x": torch.ones(2, 0)},
    r"weight must have shape \(3,\)": {"weight": torch.ones(1, 3)},
    "weight is torch.float16": {"weight": torch.ones(3).half()},
    r"residual must have shape \(2, 3\)": {"residual": torch.ones(3)},
    "cannot norm a torch.sparse_coo": {"weight": torch.ones(3).to_sparse()},
    "eps must be a number": {"eps": None},
    "eps must be finite": {"eps": -1},
    "needs a scale": {"out_dtype": torch.float8_e5m2},
    "must be a float8 dtype": {"scale": 1.0, "out_dtype": torch.int8},
    "scale must be positive": {"scale": 1e-50},
    "scale must be one float32": {"scale": torch.ones(3)},
}


@pytest.mark.distributed(2)
@on("shm", "gloo")
def test_bad_and_different_calls_are_refused_on_every_rank(rank):
    good = {"x": torch.ones(2, 3), "weight": torch.ones(3), "eps": 0}
    for message, change in BAD_CALLS.items():
        kind = (TypeError, ValueError) if rank else accel.CollectiveMismatchError
        with pytest.raises(kind, match=message if rank else "rank 1: a call with a bad argument"):
            all_reduce_rms_norm(**(good | change if rank else good))
    with pytest.raises(accel.CollectiveMismatchError, match=r"rank 1: .* 6 elements, in rows of 2"):
        all_reduce_rms_norm(torch.ones(2 + rank, 3 - rank), torch.ones(3 - rank), 0)
    with pytest.raises(
        accel.CollectiveMismatchError, match=r"(?s)0: all_reduce_rms_norm.*same code"
    ):
        accel.all_reduce(good["x"]) if rank else all_reduce_rms_norm(**good)
    assert [t.unique().tolist() for t in all_reduce_rms_norm(**good)] == [[1], [2]]


def test_with_no_group_it_is_a_norm():
    for dtype in (torch.float32, torch.float64):
        x, residual = torch.randn(2, 3, 10, dtype=dtype)
        right = torch.nn.functional.rms_norm(x + residual, [10], x[0], 1e-6), x + residual
        torch.testing.assert_close(all_reduce_rms_norm(x, x[0], 1e-6, residual=residual), right)


def interpret(rank):
    interpreted.install()
    accel.init(timeout=60)


@pytest.mark.slow
@needs_triton
@pytest.mark.distributed(3, init=False)
@on(None)
def test_the_gpus_kernel_under_the_interpreter(rank):
    interpret(rank)
    with patches.counting_fused_calls() as counts:
        # Each row is split among three programs.
        check((2, 301), torch.bfloat16, True, True, torch.float8_e4m3fn)
        assert accel.all_reduce(torch.ones(5), codec="fp").tolist() == [3] * 5
        check((1, 100), torch.float32, False, False, torch.float8_e5m2)
        with patches.norm_in_two_exchanges():
            check((2, 600), torch.float16)
        torch.use_deterministic_algorithms(True)
        check((1, 5000), torch.float32)  # too wide to fuse
    assert counts == {"quick-reduce": 5}


def norm_without_a_peer(rank):
    """Kills rank 1 after one call. Rank 0's next call must give NaN, and the one after it raise."""
    x, weight = torch.ones(2, 100), torch.ones(100)
    all_reduce_rms_norm(x, weight, 0, scale=1)[1].tolist()
    if rank:
        signal.raise_signal(signal.SIGKILL)
    assert all(t.float().isnan().all() for t in all_reduce_rms_norm(x, weight, 0, scale=1))
    accel.all_reduce(1)


@needs_triton
@pytest.mark.parametrize("transport", [None, NCCL])
def test_a_lost_rank_gives_nan_and_is_named(transport):
    with Ranks(2, transport, init=bool(transport)) as ranks:
        if transport is None:
            ranks.run(interpret)
        ranks.start(norm_without_a_peer)
        (found,) = ranks.outcomes([0])
    assert type(found.error) is accel.PeerLostError, found.trace
    assert found.error.ranks == (1,)


@needs_gpu
@pytest.mark.distributed(2)
@on("nccl")
def test_graph_replays_with_fresh_inputs_and_a_slow_rank(rank):
    shapes, graph = [(64, 4096), (4096,), (64, 4096)], torch.cuda.CUDAGraph()
    x, weight, residual = inputs = [torch.zeros(shape, dtype=torch.bfloat16) for shape in shapes]
    with accel.graph_capture() as capture, torch.cuda.graph(graph, stream=capture.stream):
        _, total = all_reduce_rms_norm(x[:3], weight, 1e-5)
        found = all_reduce_rms_norm(x, weight, 1e-5, residual=residual)
    for turn in range(20):
        for tensor, values in zip(inputs, draw(2 * turn + rank, *shapes), strict=True):
            tensor.copy_(values)
        torch.cuda._sleep(10_000_000 * (turn % 2 == rank))
        graph.replay()
        right = accel.all_reduce(x.cpu())
        assert torch.equal(total.cpu(), right[:3])
        right += residual.cpu()
        assert torch.equal(found[1].cpu(), right)
        assert_nearly_the_bits(found[0], right_norm(right, weight.cpu(), 1e-5, False))
    capture.check()
