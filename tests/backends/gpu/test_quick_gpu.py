"""Tests quick-reduce on a real GPU, between processes that map each other's memory."""

import signal
import time
import types

import pytest
import torch
import torch.distributed as dist

import accel
from accel.backends.generic import lossy
from accel.backends.gpu.quick.reducer import QuickReducer
from accel.comm import communicator
from accel.testing.conformance import reference, reference_codecs
from accel.testing.conformance.reference_codecs import gaussians
from support.accelerators import needs_gpu
from support.ranks import Ranks, gathered, given, on
from support.tensors import CODEC_DTYPES

pytestmark = needs_gpu
CODECS = ["fp", *reference_codecs.BITS]
MI = 1 << 20


IN_GROUPS = pytest.mark.parametrize(
    ("world_size", "size"),
    [(2, 2), (4, 4), (4, 2), (8, 8)],
    ids=["two", "four", "pairs", "eight"],
)


@pytest.fixture
def grouped(rank, world_size, size):
    """Splits the `world_size` ranks into groups of `size`, and sets `group` to this rank's."""
    make_groups(rank, world_size, size)


def make_groups(rank, processes, size):
    global group
    group = dist.new_subgroups(size)[0] if size < processes else dist.group.WORLD


def kernel_steps(offset=0):
    """Returns the two-shot kernel's step counter in the buffer of the rank `offset` after ours."""
    from accel.backends.gpu.quick import two_shot

    reducers = communicator.communicator_for(group).reducers(torch.get_default_device())
    (quick,) = (reducer for reducer in reducers if isinstance(reducer, QuickReducer))
    address = quick._connection.channel._large_buffers[offset] + 4 * two_shot._STEPS.value
    word = {"shape": (1,), "typestr": "<i4", "data": (address, False), "version": 2}
    return torch.as_tensor(types.SimpleNamespace(__cuda_array_interface__=word)).item()


def integers(seed, numel, dtype, low, high):
    """Returns one GPU tensor of random whole numbers for each rank of `group`."""
    generator = torch.Generator("cuda").manual_seed(
        seed * 100 + dist.get_process_group_ranks(group)[0]
    )
    return list(
        torch.randint(low, high + 1, (group.size(), numel), generator=generator, dtype=dtype)
    )


class SimulatedPeers:
    """Simulates this rank's peers, so that the torch codec can compute the expected result."""

    def __init__(self, tensors, bits):
        from accel.tensors import codecs

        size, self._rank = len(tensors), group.rank()
        stripes = [t.view(-1, size, codecs.STRIPE)[:, self._rank].float() for t in tensors]
        self._parts = torch.stack([codecs.encode(stripe, bits).view(-1) for stripe in stripes])

    def all_to_all(self, out, rows):
        out.copy_(self._parts)

    def all_gather(self, out, row):
        out.copy_(row)


def check_sum(result, tensors, codec):
    exact = sum(tensor.float() for tensor in tensors)
    if codec == "fp":
        assert torch.equal(result, exact.to(result.dtype))
        return
    assert ((result - exact).abs() <= reference_codecs.bound(tensors, codec)).all()
    if len(tensors) == 2:
        torch.testing.assert_close(result.float(), exact, atol=2.5, rtol=0.1)
    rank, size, bits = group.rank(), group.size(), reference_codecs.BITS[codec]
    in_torch = lossy.LossyReducer(SimulatedPeers(tensors, bits), rank, size)
    expected = torch.empty_like(result)
    in_torch._reduce_into(tensors[rank], expected, accel.ReduceOp.SUM, bits)
    assert torch.equal(*(t.view(-1, size, 256)[:, rank] for t in (result, expected)))


def digest(tensor):
    return (tensor.view(torch.int16).long() * torch.arange(tensor.numel())).sum().item()


def assert_each_group_agrees(digests):
    results = gathered((dist.get_process_group_ranks(group)[0], tuple(digests)))
    assert len(set(results)) == len({first for first, _ in results})


@pytest.mark.distributed
@on("nccl")
@pytest.mark.parametrize("codec", CODECS)
@IN_GROUPS
def test_random_integers(grouped, codec):
    digests = []
    cases = [(dtype, *span) for dtype in CODEC_DTYPES[:2] for span in ((1, 22), (-23, 0))]
    for seed, (case, numel) in enumerate(
        zip(cases, (8 * MI, 16 * MI, 12 * MI, 8 * MI), strict=True)
    ):
        tensors = integers(seed, numel, *case)
        mine = tensors[group.rank()]
        assert accel.explain(mine, group, codec=codec).reducer == "quick-reduce"
        before = kernel_steps()
        result = accel.all_reduce(mine, group=group, codec=codec)
        assert kernel_steps() > before
        check_sum(result, tensors, codec)
        digests.append(digest(result))
    assert_each_group_agrees(digests)


@pytest.mark.distributed
@on("nccl")
@IN_GROUPS
def test_graph_replays_with_fresh_inputs_and_a_slow_rank(grouped):
    """Captures every codec in both dtypes in one graph, with NCCL calls between them."""
    kinds = [(dtype, codec) for dtype in CODEC_DTYPES[:2] for codec in CODECS]
    inputs = {dtype: torch.zeros(8 * MI, dtype=dtype) for dtype in CODEC_DTYPES[:2]}
    small, count = torch.zeros(1000), torch.zeros(1, dtype=torch.int64)
    graph = torch.cuda.CUDAGraph()
    with accel.graph_capture() as capture:
        dist.all_reduce(count, group=group)
        torch.cuda.synchronize()
        time.sleep(0.3)  # NCCL's watchdog polls finished calls, which a capture forbids
        with torch.cuda.graph(graph, stream=capture.stream):
            results = [accel.all_reduce(inputs[d], group=group, codec=c) for d, c in kinds[:4]]
            dist.all_reduce(count, group=group)
            accel.all_reduce_(small, group=group, codec="fp")
            results += [accel.all_reduce(inputs[d], group=group, codec=c) for d, c in kinds[4:]]

    before, digests, size = kernel_steps(), [], group.size()
    for turn in range(100):
        span = (1, 22) if turn % 2 else (-23, 0)
        tensors = {dtype: integers(turn, 8 * MI, dtype, *span) for dtype in inputs}
        for dtype, tensor in inputs.items():
            tensor.copy_(tensors[dtype][group.rank()])
        small.fill_(turn + group.rank())
        count.fill_(turn)
        time.sleep(0.01 * (group.rank() == 1))
        graph.replay()
        assert (small == turn * size + size * (size - 1) // 2).all()
        assert count.item() == turn * size
        # All ranks have the same bits, so each one checks only a share of the results.
        for at, (result, (dtype, codec)) in enumerate(zip(results, kinds, strict=True)):
            if (at + turn) % size == group.rank():
                check_sum(result, tensors[dtype], codec)
        digests.append(
            digest(torch.cat([result.view(torch.int16)[turn::97] for result in results]))
        )
    capture.check()
    assert kernel_steps() >= before + 100 * len(kinds) * 2
    assert_each_group_agrees(digests)


@pytest.mark.distributed([2, 3])
@on("nccl")
@given(PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
def test_odd_sizes_and_special_values_give_the_cpus_bits(rank, world_size):
    cases = [(dtype, op) for dtype in CODEC_DTYPES for op in reference.OPS]
    for seed, (dtype, op) in enumerate(cases):
        for numel in (1, 4097, 200_003):
            values = reference.random_tensor(seed, rank, numel + 1, dtype)
            mine = values.cuda()[1:] if (rank, seed) == (1, 0) else values[1:].cuda()
            assert accel.explain(mine, op=op, codec="fp").reducer == "quick-reduce"
            result = accel.all_reduce_(mine, op, codec="fp")
            assert reference.raw(result) == reference.raw(accel.all_reduce(values[1:], op))
    for seed, (dtype, codec) in enumerate(zip(CODEC_DTYPES, reference_codecs.BITS, strict=True)):
        scales = 10.0 ** torch.linspace(-44, 38, 100_037, device="cpu")
        tensors = gaussians(seed, world_size, len(scales), dtype, scales)
        tensors[0][5], tensors[1][50_000] = torch.nan, torch.inf
        result = accel.all_reduce(tensors[rank].cuda(), "mean", codec=codec)
        reference.assert_same_bits(result, reference_codecs.reduce(tensors, "mean", codec))


def connect_within_a_capture(rank):
    tensor, graph = torch.full((MI,), rank + 1.0, dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    with accel.graph_capture() as capture, torch.cuda.graph(graph, stream=capture.stream):
        result = accel.all_reduce(tensor, codec="int8")
    graph.replay()
    return result.unique().tolist(), accel.explain(tensor, codec="int8").reducer


def use_two_streams(rank):
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for turn in range(10):
        with torch.cuda.stream(streams[turn % 2]):
            torch.cuda._sleep(5_000_000 * (turn % 2 == rank))
            tensor = torch.full((MI,), rank + turn, dtype=torch.bfloat16)
            results.append(accel.all_reduce(tensor, codec="fp"))
    torch.cuda.synchronize()
    assert [result.unique().tolist() for result in results] == [[2 * t + 1] for t in range(10)]


def steps_of_the_peer(rank):
    return kernel_steps(1)


def shut_down(rank):
    reducers = communicator.communicator_for(None).reducers(torch.get_default_device())
    connection = reducers[0]._connection
    freed = []
    connection.device.memory._call = lambda *call, real=connection.device.memory._call: (
        freed.append(call[0]),
        real(*call),
    )
    accel.shutdown()
    return freed


def test_a_first_call_in_a_capture_two_streams_and_shutdown():
    with Ranks(2, "nccl") as ranks:
        assert ranks.run(connect_within_a_capture) == [([3], "quick-reduce")] * 2
        ranks.run(use_two_streams)
        ranks.run(make_groups, 2, 2)
        (steps,) = ranks.run(steps_of_the_peer, on=[1])
        # A kernel may still be fetching from a rank that has finished, so that keeps its buffer.
        assert ranks.run(shut_down, on=[0]) == [["close"]]
        assert ranks.run(steps_of_the_peer, on=[1]) == [steps] != [0]
        assert ranks.run(shut_down, on=[1]) == [["close", "free"]]


def init(rank):
    torch.set_default_device(accel.init(timeout=60).device)
    assert accel.explain(torch.ones(4 * MI)).codec == "int4"


def reduce_until_it_fails(rank, numel):
    tensor = torch.ones(numel, dtype=torch.bfloat16)
    while True:
        result = accel.all_reduce(tensor)
        assert ((result == 3) | result.isnan()).all()
        if rank == 1:
            signal.raise_signal(signal.SIGKILL)


def use_the_gpu(rank):
    return torch.ones(5).sum().item()


@pytest.mark.parametrize("numel", [1000, 4 * MI])
def test_a_killed_rank_is_named_and_the_gpu_lives_on(numel):
    with Ranks(3, "nccl", env={"ACCEL_QUICK_REDUCE": "INT4"}, init=False) as ranks:
        ranks.run(init)
        ranks.start(reduce_until_it_fails, numel)
        for outcome in ranks.outcomes([0, 2]):
            assert type(outcome.error) is accel.PeerLostError, outcome.trace
            assert outcome.error.ranks == (1,)
        assert ranks.run(use_the_gpu, on=[0, 2]) == [5, 5]


@pytest.mark.distributed
@on("nccl")
@IN_GROUPS
def test_fp_adds_in_the_cpus_order(rank, grouped):
    for dtype in CODEC_DTYPES[:2]:
        values = reference.random_tensor(0, rank, MI, dtype)
        assert accel.explain(values.cuda(), group, codec="fp").reducer == "quick-reduce"
        before = kernel_steps()
        result = accel.all_reduce(values.cuda(), "mean", group, codec="fp")
        assert kernel_steps() > before
        assert reference.raw(result) == reference.raw(accel.all_reduce(values, "mean", group))
