"""Tests sequence-parallel transfers through peer memory, in Triton's interpreter and on a GPU."""

import itertools
import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import accel
from accel.parallel import sequence_parallel_leading_matmul as leading
from accel.parallel import sequence_parallel_trailing_matmul as trailing
from accel.testing.conformance import reference
from support import interpreted, patches
from support.accelerators import NCCL, needs_gpu, needs_triton
from support.ranks import Ranks, on
from support.sequences import (
    check_the_order,
    compare_both,
    compare_zeros_and_ones,
    mlp,
    outcome,
    plain_mlp,
    zeros_and_ones,
)
from support.tensors import draw

pytestmark = pytest.mark.slow


def interpret():
    """Initialises accel on the interpreted platform. Returns the set from `record_transfers`."""
    interpreted.install()
    accel.init(timeout=60)
    patches.fuse_at_any_size()
    return patches.record_transfers()


@needs_triton
@pytest.mark.distributed([2, 5], init=False)
@on(None)
def test_peer_memory_in_one_round_and_in_several(rank, world_size):
    transfers_used = interpret()
    from accel.backends.gpu.sequence.window import slot_bytes

    many = slot_bytes(world_size) // (8 * 4) * 3 // 2 + 1
    compare_both((world_size * many, 8, 3))
    if world_size == 2:
        compare_both((2, 3, 5, 1), dtype=torch.float16)
        for frozen in ((0,), (1, 2)):
            torch.testing.assert_close(*(outcome(f, rank, frozen=frozen) for f in (mlp, plain_mlp)))
    for dtype in (torch.bfloat16, torch.float32, torch.float64):
        check_the_order(rank, world_size, 3, 7, dtype)
    assert transfers_used == {"PeerTransfers"}
    accel.shutdown()
    assert interpreted.mappings == {}


@needs_triton
@pytest.mark.distributed(2, init=False)
@on(None)
def test_without_peer_memory_all_ranks_use_the_library(rank):
    transfers_used = interpret()
    patches.shorten_self_test()
    for defect in ("has no peer access", "refuses to map", "loses writes"):
        interpreted.defect = defect if rank else None
        compare_both((8, 3, 4), dist.new_group())
        assert (transfers_used, interpreted.mappings) == ({"OnSideStream"}, {})


@needs_triton
@pytest.mark.distributed(1, init=False)
@on(None)
def test_the_kernel_adds_any_number_of_ranks_in_the_canonical_order(rank):
    interpreted.install()
    from accel.backends.gpu.sequence import device_window

    for size in range(2, 9):
        addends, out = *draw(size, (size, 100)), torch.empty(100)
        device_window.add[(2,)](addends, out, 100, size, 64)
        reference.assert_same_bits(out, reference.reduce(list(addends)))


def fail_in_a_backward(rank, how, connect=interpret):
    """Makes rank 1 raise or be late, as `how` says, at the third barrier of a backward pass.

    On each rank whose backward returns, all gradients must be NaN. Its next collective then raises.
    """
    connect()
    from accel.backends.gpu.sequence.window import Window

    operands = [torch.ones(3, 3, requires_grad=True) for _ in range(3)]
    results, original, turns = leading(operands[0], operands[1:]), Window.barrier, itertools.count()
    accel.init(timeout=1 if how == "late" else 600)

    def troubled(window):
        if rank == 1 and next(turns) == 2:
            if how == "raises":
                raise MemoryError
            time.sleep(3)
        original(window)

    with mock.patch.object(Window, "barrier", troubled):
        gradients = torch.autograd.grad(results, operands, results)
    assert [gradient.isnan().all() for gradient in gradients] == [True] * 3
    accel.all_reduce(1)


@needs_triton
@pytest.mark.parametrize("transport", [None, NCCL])
@pytest.mark.parametrize("how", ["late", "raises"])
def test_a_rank_that_fails_between_two_barriers_makes_all_results_nan_and_is_named(transport, how):
    with Ranks(3, transport, init=bool(transport)) as ranks:
        ranks.start(fail_in_a_backward, how, patches.fuse_at_any_size if transport else interpret)
        outcomes = ranks.outcomes()
    if how == "raises":
        assert type(outcomes.pop(1).error) is MemoryError
    for found in outcomes:
        kind = accel.CollectiveTimeoutError if how == "late" else accel.PeerLostError
        assert type(found.error) is kind, found.trace
        assert found.error.ranks == (1,)


@needs_gpu
@pytest.mark.distributed(2)
@on("nccl")
@pytest.mark.parametrize("which", ["leading", "trailing"])
def test_gpus_on_two_hosts_use_the_library(rank, transfers_used, which, monkeypatch):
    patches.move_to_host(f"host {rank}", monkeypatch)
    compare_zeros_and_ones(which, dist.new_group(), True, True)
    assert transfers_used == {"OnSideStream"}


@needs_gpu
@pytest.mark.distributed([2, 3, 8])
@on("nccl")
def test_parts_that_are_larger_than_a_slot(rank, world_size, transfers_used):
    from accel.backends.gpu.sequence.window import slot_bytes

    rows = slot_bytes(world_size) // (1001 * 4) * 5 // 4
    compare_both((world_size * rows, 1001, world_size))
    check_the_order(rank, world_size, 1000, 65, torch.bfloat16)
    assert transfers_used == {"PeerTransfers"}


@needs_gpu
@pytest.mark.distributed(3)
@on("nccl")
def test_graph_replays_with_fresh_inputs_and_a_slow_gpu(rank, transfers_used):
    shapes = (64, 2, 96), (96, 8 + rank), (8 + rank, 96), (8 + rank, 96)
    inputs = [torch.zeros(shape, requires_grad=True) for shape in shapes]

    def step(function):
        result = function(*inputs)
        return [result.detach(), *torch.autograd.grad(result.sum(), inputs)]

    graph = torch.cuda.CUDAGraph()
    with accel.graph_capture() as capture:
        with torch.cuda.stream(capture.stream):
            step(mlp)
        with torch.cuda.graph(graph, stream=capture.stream):
            found = step(mlp)
    for turn in range(10):
        for tensor, values in zip(
            inputs, draw(10 * turn + rank, *shapes, kind=zeros_and_ones), strict=True
        ):
            tensor.detach().copy_(values)
        torch.cuda._sleep(20_000_000 * (turn % 3 == rank))
        graph.replay()
        torch.testing.assert_close(found, step(mlp if turn % 2 else plain_mlp))
    capture.check()
    assert transfers_used == {"PeerTransfers"}


@needs_gpu
@pytest.mark.distributed(2)
@on("nccl")
def test_calls_on_two_streams_keep_their_order(rank, transfers_used):
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for turn in range(10):
        with torch.cuda.stream(streams[turn % 2]):
            torch.cuda._sleep(5_000_000 * (turn % 2 == rank))
            results.append(trailing(torch.full((2048, 1), rank + turn + 0.0), torch.ones(1, 512)))
    torch.cuda.synchronize()
    assert [result.unique().tolist() for result in results] == [[2 * t + 1] for t in range(10)]
    assert transfers_used == {"PeerTransfers"}


def share_the_gpu_without_a_library(rank):
    os.environ.pop("NCCL_HOSTID")
    torch.set_default_device(accel.init(timeout=60).device)
    assert accel.explain(torch.ones(1)).reducer == "host"
    transfers_used = patches.record_transfers()
    compare_both((8, 3, 4))
    return transfers_used


@needs_gpu
def test_ranks_that_nccl_refuses_use_peer_memory_at_any_size():
    with Ranks(2, "nccl", init=False) as ranks:
        assert ranks.run(share_the_gpu_without_a_library) == [{"PeerTransfers"}] * 2
