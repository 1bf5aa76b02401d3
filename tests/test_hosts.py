"""Groups that span hosts, with ranks that only believe so. test_namespaces.py has real borders."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import accel
import reference
from ranks import Ranks
from test_backend import check_workers_hide_no_death
from test_bad_calls import USUAL, reduce_expecting_mismatch, still_works
from test_collectives import check_all
from test_faults import (
    LARGE,
    SMALL,
    TIMEOUT,
    all_but,
    assert_blamed,
    reduce_for_ever,
    reduce_once,
    shorten_timeout,
    shut_down,
)
from test_shared_memory import descriptors, run_out_of_memory, segments


def check_everything(rank, sizes, dtypes):
    explanation = accel.explain(torch.ones(1))
    assert (explanation.reducer, list(explanation.declined)) == ("shm+gloo", ["shm"])
    for seed, (rows, dtype) in enumerate((rows, dtype) for rows in sizes for dtype in dtypes):
        check_all(rank, seed, rows, dtype, reference.ops_for(dtype)[seed % 2 :: 2])
        # The last spans are short or empty.
        tensors = reference.random_tensors(seed, dist.get_world_size(), rows + 1, dtype)
        result = accel.all_reduce_(tensors[rank].clone())
        reference.assert_same_bits(result, reference.reduce(tensors))


@pytest.mark.parametrize(
    "hosts", ["aab", "abb", "aaab", "abab", "aabbc", "aaabbb", "aaaabbc", "abbacc", "abcdea"]
)
def test_any_placement_gives_the_bits_of_one_host(hosts):
    dtypes = [torch.float32, torch.bfloat16, torch.float16]
    with Ranks(len(hosts), hosts=hosts, env={"ACCEL_CPU_CHUNK_BYTES": "1024"}) as ranks:
        ranks.run(check_everything, [0, 2, 300], dtypes)


@pytest.fixture(scope="module")
def two_by_two():
    with Ranks(4, hosts="aabb") as ranks:
        yield ranks


def test_every_dtype(two_by_two):
    two_by_two.run(check_everything, [5, 9001], reference.DTYPES)


def test_tensors_of_several_rounds(two_by_two):
    two_by_two.run(check_everything, [300_001], [torch.float32, torch.bfloat16])


def use_subgroups(rank):
    reducers = []
    for members in ([0, 1], [1, 2], [0, 2, 3]):
        group = dist.new_group(members)
        if rank in members:
            check_all(members.index(rank), 0, 20_000, torch.bfloat16, ["sum"], group)
            reducers.append(accel.explain(1, group).reducer)
        dist.destroy_process_group(group)
    assert len(segments()) == 1
    return reducers


def test_each_subgroup_has_its_own_placement(two_by_two):
    mixed = "shm+gloo"
    expected = [["shm", mixed], ["shm", "gloo"], ["gloo", mixed], [mixed]]
    assert two_by_two.run(use_subgroups) == expected


@pytest.mark.parametrize("odd_rank", range(4))
def test_a_mismatch_reaches_every_host(two_by_two, odd_rank):
    for usual, odd in ((USUAL, 998), (USUAL, 900_000), ((900_000, *USUAL[1:]), 0)):
        calls = [(odd, *USUAL[1:]) if rank == odd_rank else usual for rank in range(4)]
        errors = two_by_two.run(reduce_expecting_mismatch, calls)
        assert [error.ranks for error in errors] == [(odd_rank,)] * 4
    assert two_by_two.run(still_works) == [10] * 4


@pytest.mark.parametrize(("numel", "culprit"), [(SMALL, 0), (SMALL, 3), (LARGE, 1), (LARGE, 2)])
def test_a_killed_rank_is_named_on_every_host(numel, culprit):
    with Ranks(4, hosts="aabb") as ranks:
        ranks.start(reduce_for_ever, numel)
        time.sleep(0.3)
        ranks.signal(culprit, signal.SIGKILL)
        killed = time.monotonic()
        assert (
            max(assert_blamed(ranks, all_but(culprit), accel.PeerLostError, culprit)) - killed < 5
        )


@pytest.mark.parametrize(("numel", "culprit"), [(SMALL, 3), (LARGE, 0)])
def test_a_stopped_rank_is_named_on_every_host(numel, culprit):
    with Ranks(4, hosts="aabb") as ranks:
        ranks.run(shorten_timeout)
        ranks.start(reduce_for_ever, numel)
        time.sleep(0.3)
        ranks.signal(culprit, signal.SIGSTOP)
        stopped = time.monotonic()
        ended = assert_blamed(ranks, all_but(culprit), accel.CollectiveTimeoutError, culprit)
        assert max(ended) - stopped < TIMEOUT + 2


@pytest.mark.parametrize("culprit", [0, 1], ids=["on the network", "in shared memory"])
def test_ctrl_c_reaches_every_host(culprit):
    with Ranks(4, hosts="aabb") as ranks:
        ranks.start(reduce_once, on=[0, 1, 2])
        time.sleep(0.3)
        assert ranks.interrupt(culprit) < 1
        ranks.start(reduce_once, on=[culprit, 3])
        assert_blamed(ranks, range(4), accel.PeerLostError, culprit)


def holds_memory(rank):
    return segments() or descriptors()


def test_a_rank_that_has_left_is_named_and_holds_no_memory():
    with Ranks(4, hosts="aabb") as ranks:
        ranks.run(shut_down, on=[1])
        assert not ranks.run(holds_memory, on=[1])[0]
        ranks.start(reduce_once, on=all_but(1))
        assert_blamed(ranks, all_but(1), accel.PeerLostError, 1)


def test_dataloader_workers_hide_no_death_from_another_host():
    with Ranks(3, hosts="aab") as ranks:
        check_workers_hide_no_death(ranks)


def start(rank, transport="auto"):
    os.environ["ACCEL_CPU_TRANSPORT"] = transport
    accel.init(timeout=60)
    check_all(rank, 0, 20_000, torch.bfloat16, ["mean"])
    return str(accel.explain(1))


def test_if_one_host_cannot_share_memory_all_use_gloo():
    with Ranks(4, hosts="aabb", init=False) as ranks:
        for error in ranks.errors(start, "shm"):
            assert "cannot be used: the ranks are on 2 hosts" in str(error)
        ranks.run(run_out_of_memory, on=[3])
        (explanation,) = set(ranks.run(start))
    assert "on gloo\n  shm declined: rank 3: cannot map rank 2's memory" in explanation
