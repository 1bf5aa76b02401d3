"""Tests subgroups, stateless groups, and world groups that the user created without accel."""

import os
import socket
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import accel
from accel.testing.conformance import reference
from support.ranks import Ranks, shared_port


def check_group(group, members, rank, seed=0):
    """Checks a small and a large all-reduce in `group`, whose global ranks are `members`."""
    for numel in (7, 90_000):
        tensors = [reference.random_tensor(seed, r, numel, torch.float32) for r in members]
        result = accel.all_reduce(tensors[members.index(rank)], "mean", group)
        reference.assert_same_bits(result, reference.reduce(tensors, "mean"))
    assert accel.explain(result, group).reducer == os.environ.get("ACCEL_CPU_TRANSPORT", "shm")


def use_subgroups(rank):
    for members in ([1, 3], [0, 2, 3], [2]):
        group = dist.new_group(members)
        if rank in members:
            check_group(group, members, rank)
        else:
            with pytest.raises(ValueError, match="not a member"):
                accel.all_reduce(1, group=group)
        accel.destroy_group(group)

    mesh = init_device_mesh("cpu", (2, 2))
    check_group(mesh.get_group(0), [rank % 2, rank % 2 + 2], rank)
    check_group(mesh.get_group(1), [rank // 2 * 2, rank // 2 * 2 + 1], rank)
    with pytest.raises(TypeError, match="get_group"):
        accel.all_reduce(1, group=mesh)


@pytest.mark.distributed(4, fresh=True)
def test_subgroups_and_mesh_dimensions(rank):
    use_subgroups(rank)


@pytest.mark.distributed(2)
def test_two_groups_with_the_same_ranks(rank):
    done = []

    def work(group, seed):
        for _ in range(20):
            check_group(group, [0, 1], rank, seed)
        done.append(seed)

    threads = [threading.Thread(target=work, args=(dist.new_group(), seed)) for seed in (1, 2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(done) == [1, 2]


@pytest.mark.distributed(2)
def test_the_users_own_messages_are_not_disturbed(rank):
    group, peer = dist.new_group(), 1 - rank
    tagged, anywhere = torch.zeros(8, 5), torch.zeros(5)
    pending = [dist.irecv(tagged[tag], peer, group, tag) for tag in range(4)]
    pending += [dist.isend(torch.full((5,), rank + t + 1.0), peer, group, t) for t in range(4, 8)]
    pending += [dist.irecv(anywhere, None, group, 99)]
    summed = torch.full((100_000,), rank + 1.0)
    pending += [dist.all_reduce(summed, group=group, async_op=True)]

    check_group(group, [0, 1], rank)

    pending += [dist.isend(torch.full((5,), rank + t + 1.0), peer, group, t) for t in range(4)]
    pending += [dist.irecv(tagged[tag], peer, group, tag) for tag in range(4, 8)]
    pending += [dist.isend(torch.full((5,), 42.0), peer, group, 99)]
    for work in pending:
        work.wait()
    assert tagged[:, 0].tolist() == [peer + tag + 1 for tag in range(8)]
    assert (anywhere[0], summed[-1]) == (42, 3)


@pytest.mark.distributed(3, fresh=True)
def test_scratch_memory_does_not_grow_with_the_tensor(rank):
    def peak():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1024

    tensor = torch.full((48 << 20,), rank + 1.0)
    before = peak()
    assert accel.all_reduce_(tensor)[-1] == 6
    assert peak() - before < 32  # in MiB; the tensor takes 192


@pytest.mark.distributed(2, init=False)
@pytest.mark.parametrize("debug", ["OFF", "DETAIL"])
def test_a_world_made_by_init_process_group(rank, debug):
    os.environ["TORCH_DISTRIBUTED_DEBUG"] = debug
    dist.set_debug_level_from_env()
    for _ in range(2):
        store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
        store = dist.PrefixStore(str(_), store)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        check_group(None, [0, 1], rank)
        dist.destroy_process_group()


@pytest.mark.distributed(2, init=False)
def test_an_adopted_world_survives_shutdown(rank):
    dist.init_process_group("gloo")
    for _ in range(2):
        ctx = accel.init()
        assert (ctx.rank, ctx.world_size) == (rank, 2)
        check_group(None, [0, 1], rank)
        accel.shutdown()
        assert dist.is_initialized()
    check_group(None, [0, 1], rank)


@pytest.mark.distributed(3, init=False)
def test_stateless_groups(rank):
    port = shared_port()
    for _ in range(3):  # the same port each time
        group = accel.stateless_group("localhost", port, rank, 3)
        assert isinstance(group, dist.ProcessGroup)
        check_group(group, [0, 1, 2], rank)
        tensor = torch.ones(1)
        dist.all_reduce(tensor, group=group)
        assert tensor == 3
        time.sleep(0.2 * (rank == 0))
        accel.destroy_group(group)
        accel.destroy_group(group)
        with pytest.raises(accel.AccelError, match="destroyed"):
            accel.all_reduce(1, group=group)
    assert not dist.is_initialized()


def bridge_two_worlds(rank, port, first):
    """Joins a stateless group of four as rank `first + rank`, and uses it after a shutdown."""
    group = accel.stateless_group("127.0.0.1", port, first + rank, 4, "gloo", timeout=60)
    check_group(None, [0, 1], rank)
    accel.shutdown()
    check_group(group, [0, 1, 2, 3], first + rank)


def test_a_stateless_group_joins_two_worlds_and_outlives_them():
    port = accel.find_available_port()
    with Ranks(2) as trainers, Ranks(2) as servers:
        trainers.start(bridge_two_worlds, port, 0)
        servers.start(bridge_two_worlds, port, 2)
        assert [outcome.trace for outcome in trainers.outcomes() + servers.outcomes()] == [""] * 4


def join_as(rank, port, claims, timeout):
    """Joins a stateless group, with the (rank, world size) in `claims[rank]`."""
    accel.stateless_group("127.0.0.1", port, *claims[rank], timeout=timeout)


def test_ranks_that_never_join_are_named():
    with Ranks(2, init=False) as ranks:
        for error in ranks.errors(join_as, accel.find_available_port(), [(0, 4), (2, 4)], 1):
            assert error.ranks == (1, 3)
            assert "ranks 1, 3" in str(error)
        (error,) = ranks.errors(join_as, accel.find_available_port(), [(1, 2)], 0.2, on=[0])
        assert (type(error), error.ranks) == (accel.CollectiveTimeoutError, (0,))


@pytest.mark.parametrize(
    ("claims", "message"),
    [([(0, 3), (1, 3), (1, 3)], "two processes claim to be rank 1"), ([(0, 2), (1, 3)], "expects")],
)
def test_conflicting_claims_are_named(claims, message):
    with Ranks(len(claims), init=False) as ranks:
        errors = ranks.errors(join_as, accel.find_available_port(), claims, 2)
    assert all(isinstance(error, accel.AccelError) for error in errors)
    assert any(message in str(error) for error in errors)


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(accel.AccelError, match=f"port {port} .* in use"):
            accel.stateless_group("127.0.0.1", port, 0, 2)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"rank": 2}, ValueError, "rank must be from 0 to 1"),
        ({"world_size": 0}, ValueError, "world_size must be at least 1"),
        ({"port": "80"}, TypeError, "port must be an int"),
        ({"host": None}, TypeError, "host must be"),
        ({"timeout": 0}, ValueError, "timeout must be"),
        ({"timeout": "1"}, TypeError, "timeout must be"),
        ({"backend": "pigeon"}, accel.PlatformError, "backend 'pigeon'"),
    ],
)
def test_stateless_group_checks_its_arguments(change, error, message):
    with pytest.raises(error, match=message):
        accel.stateless_group(
            **{"host": "localhost", "port": 1, "rank": 0, "world_size": 2} | change
        )


def test_a_rank_may_give_up_joining_and_try_again():
    port, claims = accel.find_available_port(), [(rank, 3) for rank in range(3)]
    with Ranks(3, init=False) as ranks:
        ranks.start(join_as, port, claims, 60, on=[0])
        (error,) = ranks.errors(join_as, port, claims, 1, on=[1])
        assert isinstance(error, accel.CollectiveTimeoutError)
        ranks.start(join_as, port, claims, 60, on=[1, 2])
        assert [outcome.trace for outcome in ranks.outcomes()] == [""] * 3
