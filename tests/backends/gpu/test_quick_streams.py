"""Stress-tests quick-reduce's kernels. The ranks are streams of one GPU, so they overlap."""

import functools
import os
import sys

import pytest
import torch

from accel.tensors.norm import Norm
from support.accelerators import WITH_GPU, needs_gpu
from support.commands import require, run

pytestmark = needs_gpu
CALLS = 50_000


def alternate_shapes(size):
    """Alternates two sizes. This would hang a kernel whose buffer offsets depend on the size."""
    from streams import StreamRanks

    ranks, steps = StreamRanks(size), []
    wrong = torch.zeros(size, dtype=torch.int64, device="cuda")
    for value, numel in ((0, 1024 * 1024), (1, 1024 * 2048)):
        sources = torch.full((size, numel), value, dtype=torch.float16, device="cuda")
        outs = torch.empty_like(sources)
        steps.append((ranks.calls(sources, outs, "int4"), outs, value * size))

    def step(rank, launch=True):
        for calls, outs, right in steps:
            outs[rank].fill_(-1)
            calls[rank]() if launch else outs[rank].fill_(right)
            wrong[rank] += (outs[rank] != right).any()

    repeat(ranks, step, CALLS // 2)
    assert wrong.tolist() == [0] * size


def vary_the_data(size):
    """Changes every value on every call, so a stale or misplaced read gives a wrong sum."""
    from streams import StreamRanks

    ranks, steps = StreamRanks(size), []
    wrong, turns = torch.zeros(2, size, dtype=torch.int64, device="cuda")
    for numel in (1 << 20, 5000, 300_016, 8192):
        by_place = torch.randint(1 << 16, (size, numel), device="cuda").float()
        sources, outs = torch.empty_like(by_place), torch.empty_like(by_place)
        steps.append((ranks.calls(sources, outs, "fp"), by_place, by_place.sum(0), sources, outs))

    def step(rank, launch=True):
        for calls, by_place, total, sources, outs in steps:
            turns[rank] += 1
            torch.add(by_place[rank], turns[rank], out=sources[rank])
            right = total + size * turns[rank]
            calls[rank]() if launch else outs[rank].copy_(right)
            wrong[rank] += (outs[rank] != right).any()

    repeat(ranks, step, CALLS // 4)
    assert (wrong.tolist(), turns.tolist()) == ([0] * size, [CALLS + 4] * size)


def norm_in_every_way(size):
    """Alternates shapes that share one buffer, so reading another call's data gives an error."""
    from streams import StreamRanks

    ranks, steps = StreamRanks(size), []
    wrong, turns = torch.zeros(2, size, dtype=torch.int64, device="cuda")
    for shape in ((1, 4096), (64, 4096), (3, 1001)):
        by_place = torch.randint(8, (size, *shape), device="cuda").bfloat16()
        sources, outs, totals = torch.empty_like(by_place.expand(3, -1, -1, -1))
        norm = Norm(torch.ones_like(by_place[0, 0]), 1e-5, None, None, torch.bfloat16)
        launches = [
            channel.norm_launch(source, norm, out, total)
            for channel, source, out, total in zip(
                ranks.channels, sources, outs, totals, strict=True
            )
        ]
        for launch in launches:
            launch.load()
        steps.append((launches, norm, by_place, by_place.sum(0), sources, outs, totals))

    def step(rank, launch=True):
        for launches, norm, by_place, total, sources, outs, totals in steps:
            turns[rank] += 1
            torch.add(by_place[rank], turns[rank] % 7, out=sources[rank])
            normed, right = norm.apply(total + size * (turns[rank] % 7))
            launches[rank].run() if launch else (
                outs[rank].copy_(normed),
                totals[rank].copy_(right),
            )
            wrong[rank] += ((totals[rank] != right) | ~((outs[rank] - normed).abs() < 0.02)).any()

    repeat(ranks, step, 2000)
    assert wrong.tolist() == [0] * size


def repeat(ranks, step, times):
    size = len(ranks.channels)
    for rank in range(size):
        step(rank, launch=False)  # loads torch's kernels
    graphs = ranks.capture([functools.partial(step, rank) for rank in range(size)], 25)
    for _ in range(times // 25):
        ranks.replay(graphs)


def in_a_process(*calls, wrapper=()):
    code = "; ".join(["import test_quick_streams as tests", *(f"tests.{call}" for call in calls)])
    env = WITH_GPU | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return run(*wrapper, sys.executable, "-c", code, env=env)


@pytest.mark.parametrize("size", [4, 8])
def test_fifty_thousand_calls_of_each_kind(size):
    in_a_process(f"alternate_shapes({size})", f"vary_the_data({size})")


@pytest.mark.parametrize("size", [2, 3, 8])
def test_thousands_of_norms(size):
    in_a_process(f"norm_in_every_way({size})")


def touch_every_border(ctx):
    import accel

    for dtype, codec in ((torch.bfloat16, "fp"), (torch.bfloat16, "int6"), (torch.float32, "int8")):
        for numel in (1, 1001, 32_768, 1_000_003, 10_000_000):
            tensor = torch.ones(numel, dtype=dtype, device=ctx.device)
            assert accel.explain(tensor, codec=codec).reducer == "quick-reduce"
            assert (accel.all_reduce(tensor, codec=codec) == 2).all()
    for shape in ((3, 1001), (2, 4096)):
        x = torch.ones(shape, dtype=torch.bfloat16, device=ctx.device)
        out, _ = accel.fusion.all_reduce_rms_norm(x, x[0].clone(), 0, residual=x, scale=0.5)
        assert (out.float() == 2).all()
    for length, backend in ((1, "triton"), (37, "triton"), (37, "math")):
        q, k = (x.new_ones(1, heads, length, 64) for heads in (3, 1))
        out = accel.attention(q, k, k, is_causal=True, output_scale=0.5, backend=backend)
        assert (out.float() == 2).all()


def spawn_two_ranks():
    import accel

    accel.spawn(touch_every_border, 2)


def test_memcheck_finds_nothing(monkeypatch):
    # Without torch's cache, each tensor has its own allocation, so a read beyond it is caught.
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")
    tool = [require("compute-sanitizer"), "--target-processes=all", "--error-exitcode=9"]
    assert "ERROR SUMMARY: 0 errors" in in_a_process("spawn_two_ranks()", wrapper=tool).stdout
