"""Tests groups, the choice of reducer, and failures on accelerators.

collectives/test_reductions.py tests the results for particular inputs.
"""

import logging
import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import accel
from accel.testing.conformance import reference
from support import patches
from support.accelerators import NCCL, needs_gpu
from support.ranks import Ranks, given, on, shared_port


@pytest.fixture(scope="module", params=["npu-double", NCCL])
def transport(request):
    return request.param


def check_group(group, members, rank, reducer=None):
    """Checks all-reduces of device tensors, CPU tensors and Python numbers in `group`.

    `members` are its global ranks. Device tensors must use `reducer`, by default the library.
    """
    platform = accel.current_platform()
    device, me = platform.set_device(0), members.index(rank)
    for numel in (7, 90_000):
        tensors = [reference.random_tensor(numel, r, numel, torch.float32) for r in members]
        mine, right = tensors[me].to(device), reference.reduce(tensors, "mean")
        reference.assert_within_rounding(accel.all_reduce(mine, "mean", group), tensors, "mean")
        reference.assert_same_bits(accel.all_reduce(mine, "mean", group, deterministic=True), right)
        reference.assert_same_bits(accel.all_reduce(tensors[me], "mean", group), right)
    number, total = accel.all_reduce([rank, torch.tensor(rank, device=device)], "sum", group)
    assert number == total.item() == sum(members)
    assert accel.explain(mine, group).reducer == (reducer or platform.dist_backend)
    assert accel.explain(tensors[me], group).reducer == "shm"


@pytest.mark.slow
@pytest.mark.distributed
@pytest.mark.parametrize(
    ("transport", "world_size", "largest"),
    [
        ("npu-double", 3, 5003),
        ("gpu-double", 7, 5003),
        *(pytest.param("nccl", size, 1_200_007, marks=needs_gpu) for size in (2, 4, 7)),
    ],
)
def test_deterministic_gives_the_cpus_bits_down_to_the_nans(rank, largest):
    for seed, dtype in enumerate(reference.DTYPES):
        for op, numel in zip(reference.ops_for(dtype), (largest, 3001, 3001, 77), strict=False):
            values = reference.random_tensor(seed, rank, numel, dtype)
            on_device = values.to(torch.get_default_device())
            torch.use_deterministic_algorithms(seed % 2 == 0)
            result = accel.all_reduce(on_device, op, deterministic=seed % 2 == 1 or None)
            assert reference.raw(result) == reference.raw(accel.all_reduce(values, op)), (dtype, op)


@pytest.mark.distributed(2)
def test_explain_says_why_the_library_was_passed_over(rank, transport):
    if rank == 1:  # this call of `explain` needs no other rank
        explanation = accel.explain(torch.ones(4), deterministic=True)
        library, exact = ("nccl", "ordered") if transport == "nccl" else ("hccl", "host")
        assert explanation.reducer == exact
        assert "deterministic" in explanation.declined[library]


def use_subgroups(rank):
    assert dist.get_backend() == accel.select_backend()
    check_group(None, [0, 1, 2], rank)
    group = dist.new_group([0, 2])
    if rank != 1:
        check_group(group, [0, 2], rank)
    accel.destroy_group(group)


@pytest.mark.distributed(3)
def test_the_world_and_subgroups(rank):
    use_subgroups(rank)


def use_a_plain_world(rank, backend):
    """Checks a world from `init_process_group`, before, during and after accel's own init.

    In `backend`, {0} stands for the device type and {1} for the vendor's backend.
    """
    platform = accel.current_platform()
    platform.set_device(0)
    dist.init_process_group(backend.format(platform.device_type, platform.dist_backend))
    reducer = "host" if backend == "gloo" else None
    check_group(None, [0, 1], rank, reducer)
    for _ in range(2):
        assert accel.init(timeout=50).device == torch.device(platform.device_type, 0)
        check_group(None, [0, 1], rank, reducer)
        accel.shutdown()
    dist.destroy_process_group()


@pytest.mark.distributed(2, init=False)
@pytest.mark.parametrize("backend", ["{1}", "cpu:gloo,{0}:{1}", "gloo"])
def test_a_world_made_by_init_process_group(rank, backend):
    use_a_plain_world(rank, backend)


@pytest.mark.distributed(2, init=False)
def test_stateless_groups(rank):
    port = shared_port()
    device = accel.current_platform().set_device(0)
    for backend, reducer in ((None, None), (accel.select_backend(), None), ("gloo", "host")):
        group = accel.stateless_group("localhost", port, rank, 2, backend, timeout=60)
        check_group(group, [0, 1], rank, reducer)
        if reducer is None:
            tensor = torch.ones(1, device=device)
            dist.all_reduce(tensor, group=group)
            assert tensor.item() == 2
        accel.destroy_group(group)
        accel.destroy_group(group)
    assert not dist.is_initialized()


@pytest.mark.distributed(2, init=False)
@pytest.mark.parametrize("adopt", [False, True])
def test_ranks_that_share_a_device_work_with_one_notice(rank, adopt):
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "0"
    os.environ.pop("NCCL_HOSTID", None)
    notices = []
    logging.getLogger("accel").addFilter(lambda record: notices.append(record.getMessage()))
    if adopt:
        dist.init_process_group(accel.select_backend())
    ctx = accel.init(timeout=60)
    assert ctx.device.index == 0
    assert dist.get_backend() == (accel.select_backend() if adopt else "gloo")
    check_group(None, [0, 1], rank, "host")
    if ctx.platform.is_cuda() and not adopt:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(ctx.device))
        model(torch.full((1,), rank + 1.0, device=ctx.device)).backward()
        assert model.module.weight.grad.item() == 1.5
    assert ["ranks 0, 1 share a device" in notice for notice in notices] == [True] * (rank == 0)


@pytest.mark.distributed(3, init=False)
def test_a_rank_that_finds_no_device_is_named(rank):
    if rank == 1:
        os.environ.update(ASCEND_RT_VISIBLE_DEVICES="", CUDA_VISIBLE_DEVICES="")
    with pytest.raises(accel.PlatformError, match="rank 1: cpu") as caught:
        accel.init(timeout=60)
    assert caught.value.ranks == (1,)


def make_a_group(rank):
    global subgroup
    subgroup = dist.new_group()
    accel.init(timeout=1)


def reduce_in_the_group(rank, on_device):
    accel.all_reduce(torch.ones(1) if on_device else 1, group=subgroup)


@pytest.mark.parametrize("on_device", [True, False])
def test_a_rank_that_misses_a_groups_first_call_is_named(transport, on_device):
    with Ranks(3, transport) as ranks:
        ranks.run(make_a_group)
        for error in ranks.errors(reduce_in_the_group, on_device, on=[0, 1]):
            assert (type(error), error.ranks) == (accel.CollectiveTimeoutError, (2,))


def refuse_alone(rank):
    """Makes two calls with bad arguments, which must raise although no other rank takes part."""
    with pytest.raises(ValueError, match="share memory"):
        accel.all_reduce_(torch.ones(1).expand(4))
    with pytest.raises(TypeError, match="NoneType"):
        accel.all_reduce(None)


def test_unchecked_a_bad_argument_is_raised_without_waiting_for_the_peers(pair):
    pair.run(refuse_alone, on=[1])
    pair.run(check_world_of_two)


def check_world_of_two(rank):
    check_group(None, [0, 1], rank)


#: Calls that do not match rank 0's, by a pattern for how the error describes them.
ODD_CALLS = {
    "998 elements, on the device": lambda: accel.all_reduce_(torch.ones(998)),
    " 0 elements, on the device": lambda: accel.all_reduce_(torch.ones(0)),
    "SUM of int32": lambda: accel.all_reduce_(torch.ones(1000, dtype=torch.int32)),
    "MAX of float32": lambda: accel.all_reduce_(torch.ones(1000), "max"),
    "device, deterministic": lambda: accel.all_reduce_(torch.ones(1000), deterministic=True),
    "1000 elements$": lambda: accel.all_reduce_(torch.ones(1000, device="cpu")),
    "Python numbers": lambda: accel.all_reduce(1.0),
    "bad argument": lambda: accel.all_reduce(torch.ones(1000), "prod"),
    "a bad argument": lambda: accel.all_reduce(None),
}


@pytest.mark.distributed(2)
@given(ACCEL_CHECK_CALLS="1")
@pytest.mark.parametrize("words", ODD_CALLS)
def test_the_check_catches_a_mismatch_and_the_group_lives_on(rank, words):
    tensor = torch.ones(1000)
    if rank == 1 and "bad" in words:
        with pytest.raises((TypeError, ValueError)):
            ODD_CALLS[words]()
        return check_world_of_two(rank)
    with pytest.raises(accel.CollectiveMismatchError, match=f"rank 1: .*{words}") as caught:
        ODD_CALLS[words]() if rank else accel.all_reduce_(tensor)
    assert "rank 0: all_reduce SUM of float32, 1000 elements, on the device" in str(caught.value)
    assert tensor.tolist() == [1] * 1000
    check_world_of_two(rank)


def init_with_a_setting_on_rank_1(rank, value):
    os.environ["ACCEL_CHECK_CALLS"] = value if rank == 1 else "0"
    torch.set_default_device(accel.init(timeout=60).device)


def reduce_ones(rank):
    accel.all_reduce(torch.ones(4))


def test_one_ranks_check_holds_for_all_and_names_a_dead_rank(transport):
    with Ranks(3, transport, init=False) as ranks:
        for error in ranks.errors(init_with_a_setting_on_rank_1, "yes"):
            assert "rank 1: ACCEL_CHECK_CALLS='yes' is not valid" in str(error)
    with Ranks(3, transport, init=False) as ranks:
        ranks.run(init_with_a_setting_on_rank_1, "1")
        ranks.run(reduce_ones)
        ranks.signal(1, signal.SIGKILL)
        for error in ranks.errors(reduce_ones, on=[0, 2]):
            assert (type(error), error.ranks) == (accel.PeerLostError, (1,))


@pytest.mark.distributed(2, init=False)
def test_a_library_kept_on_loopback_is_not_asked_to_span_hosts(rank):
    port = shared_port()
    os.environ.pop("NCCL_SOCKET_IFNAME", None)
    type(accel.current_platform()).loopback_environment = {"NCCL_SOCKET_IFNAME": "lo"}
    accel.init(timeout=60)
    assert os.environ["NCCL_SOCKET_IFNAME"] == os.environ["GLOO_SOCKET_IFNAME"] == "lo"
    patches.move_to_host(f"host {rank}")
    with pytest.raises(accel.AccelError, match=r"spans hosts.* set NCCL_SOCKET_IFNAME"):
        accel.stateless_group("localhost", port, rank, 2)


@pytest.mark.distributed(3, fresh=True)
@on(NCCL)
def test_calls_follow_the_current_stream_and_can_be_captured(rank):
    stream, graph, ops = torch.cuda.Stream(), torch.cuda.CUDAGraph(), ("sum", "mean", "max")
    tensor = torch.zeros(1000)

    def reduce_all():
        return [accel.all_reduce(tensor, op, deterministic=d) for op in ops for d in (False, True)]

    def check(results, value):
        right = [3 * value + 3] * 2 + [value + 1] * 2 + [value + 2] * 2
        assert [result[-1].item() for result in results] == pytest.approx(right)

    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        tensor.fill_(rank)
        check(reduce_all(), 0)
    time.sleep(0.5)  # NCCL's watchdog polls finished calls, which a capture forbids
    with torch.cuda.graph(graph, stream=stream):
        captured = reduce_all()
    for value in (10, 20):
        tensor.fill_(value + rank)
        graph.replay()
        check(captured, value)
