"""Checks quick-reduce, accel's all-reduce kernel over GPU peer memory, where it is supported."""

import math
import re
import time

import pytest
import torch
import torch.distributed as dist

import accel
from accel.tensors import codecs

from . import reference, reference_codecs
from .helpers import Check, assert_repeats

pytestmark = pytest.mark.distributed

_NAME = "quick-reduce"
# Reasons for declining a call that mean quick-reduce does not support this setup, so the checks
# skip. Any other reason, such as a failed self-test, is a fault that falling back would hide.
_NOT_OFFERED = re.compile(r"it serves |it needs sm_|no peer access")
# These sizes cover both the one-shot and the two-shot kernel.
_NUMELS = (1, 4097, 200_003)
# Enough values to need several rounds, each of which fills the peer buffers once. On an MI300X with
# two ranks, one round holds ten million values.
_SEVERAL_ROUNDS = 32_000_000
_MOST_GROUPS = 40


@pytest.fixture
def quick(check: Check) -> Check:
    """Returns `check` if quick-reduce works. Skips if it is unsupported, and fails if broken."""
    check.skip_if_kernels_share_a_device()
    tensor = torch.ones(1).to(check.device)
    found = accel.explain(tensor, codec="fp")
    if found.reducer != _NAME:
        reason = found.declined.get(_NAME)
        if reason is None or _NOT_OFFERED.search(reason):
            pytest.skip(f"not offered: {reason or 'the platform has no such reducer'}")
        pytest.fail(f"quick-reduce should work on this hardware, but fell back: {reason}")
    return check


@pytest.mark.parametrize("op", reference.OPS)
def test_lossless_has_the_canonical_bits(quick: Check, op: str) -> None:
    for seed, dtype in enumerate(codecs.DTYPES):
        for numel in _NUMELS:
            tensors, mine = quick.data(seed, numel, dtype)
            assert quick.record_reducer(mine, op=op, codec="fp") == _NAME
            result = quick.hash_result(accel.all_reduce(mine, op, codec="fp"))
            reference.assert_same_bits(result, reference.reduce(tensors, op))
    quick.assert_ranks_agree()


@pytest.mark.parametrize("codec", reference_codecs.BITS)
def test_a_lossy_codec_has_the_documented_bits(quick: Check, codec: str) -> None:
    for seed, dtype in enumerate(codecs.DTYPES):
        op = ("sum", "mean")[seed % 2]
        for numel in _NUMELS[1:]:
            scales = 10.0 ** torch.linspace(-30, 30, numel) if dtype != torch.float16 else 1.0
            tensors = reference_codecs.gaussians(seed, quick.size, numel, dtype, scales)
            tensors[-1][100:101] = math.inf
            mine = tensors[quick.rank].to(quick.device, copy=True)
            assert quick.record_reducer(mine, op=op, codec=codec) == _NAME
            result = quick.hash_result(accel.all_reduce_(mine, op, codec=codec))
            reference.assert_same_bits(result, reference_codecs.reduce(tensors, op, codec))
    quick.assert_ranks_agree()


@pytest.mark.parametrize("codec", ["fp", *reference_codecs.BITS])
def test_several_rounds_through_the_buffers(quick: Check, codec: str) -> None:
    # The data repeats after every rank has summed 61 stripes of values. 61 is prime, so no two
    # rounds through the buffers hold the same data.
    length = reference_codecs.STRIPE * quick.size * 61
    for seed in range(2):
        periods = reference_codecs.gaussians(seed, quick.size, length, torch.bfloat16)
        mine = quick.repeated(periods[quick.rank], _SEVERAL_ROUNDS)
        assert quick.record_reducer(mine, codec=codec) == _NAME
        if codec in reference_codecs.BITS:
            right = reference_codecs.reduce(periods, "sum", codec)
        else:
            right = reference.reduce(periods)
        assert_repeats(accel.all_reduce(mine, codec=codec), right, codec)


def _places(numel: int, device: torch.device) -> torch.Tensor:
    """Returns values that depend on their position, which exposes data from a wrong offset.

    Callers add the iteration number, which also exposes stale data from an earlier call.
    """
    return (torch.arange(numel, device=device) % 4099).float()


def test_many_calls_of_changing_size(quick: Check) -> None:
    """Issues calls back to back, without synchronising, to expose memory-ordering bugs."""
    places, ranks = _places(1 << 20, quick.device), sum(range(quick.size))
    assert quick.record_reducer(places, codec="fp") == _NAME
    wrong = torch.zeros((), dtype=torch.int64, device=quick.device)
    for turn in range(400):
        values = places[: (1 << 20, 5000, 300_016, 8192)[turn % 4]] + turn
        result = accel.all_reduce(values + quick.rank, codec="fp")
        wrong += (result != values * quick.size + ranks).sum()
    assert wrong.item() == 0


def test_graph_replays_with_a_slow_rank(quick: Check) -> None:
    quick.skip_unless_graphs()
    places = [_places(numel, quick.device) for numel in (1000, 1 << 20)]
    inputs = [torch.zeros_like(each) for each in places]
    assert quick.record_reducer(inputs[0], codec="fp") == _NAME
    with quick.captured() as (graph, capture):
        results = [accel.all_reduce(tensor, codec="fp") for tensor in inputs]
    for turn in range(20):
        for tensor, base in zip(inputs, places, strict=True):
            tensor.copy_(base + turn + quick.rank)
        time.sleep(0.01 * (quick.rank == turn % quick.size))
        graph.replay()
        for result, base in zip(results, places, strict=True):
            assert torch.equal(result, (base + turn) * quick.size + sum(range(quick.size)))
    capture.check()


def test_a_destroyed_group_frees_its_buffers(quick: Check) -> None:
    module, places = torch.get_device_module(quick.device), _places(5000, quick.device)
    if not hasattr(module, "mem_get_info"):
        pytest.skip("the device does not report its free memory")

    def free_memory() -> int:
        # Ranks may share a device, so none may allocate while another measures.
        accel.barrier()
        free: int = module.mem_get_info()[0]
        accel.barrier()
        return free

    # Loading kernels, and other processes, also change the free memory. So look for three groups
    # in a row that each give back what they took.
    in_a_row = 0
    for turn in range(_MOST_GROUPS):
        before, group = free_memory(), dist.new_group()
        assert quick.record_reducer(places, codec="fp", group=group) == _NAME
        result = accel.all_reduce(places + turn + quick.rank, group=group, codec="fp")
        assert torch.equal(result, (places + turn) * quick.size + sum(range(quick.size)))
        while_used = free_memory()
        accel.destroy_group(group)
        afterwards = free_memory()
        kept, freed = before - afterwards, afterwards - while_used
        in_a_row = in_a_row + 1 if accel.all_reduce(abs(kept) < freed / 3, "min") else 0
        if in_a_row == 3:
            return
    pytest.fail(f"groups keep memory: the last one kept {kept} bytes, and freed {freed}")
