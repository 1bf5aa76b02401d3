"""Steps and checks for tests that kill, stop or interrupt a rank."""

import os
import signal
import time

import pytest
import torch
import torch.distributed as dist

import accel

TIMEOUT = 2
SMALL, LARGE = 10, 4_000_000
kept = {}


def reduce_once(rank, numel=SMALL):
    return accel.all_reduce_(torch.ones(numel), group=kept.get("group"))[0].item()


def reduce_for_ever(rank, numel):
    tensor = torch.zeros(numel)
    while True:
        accel.all_reduce_(tensor)


def shorten_timeout(rank):
    accel.init(timeout=TIMEOUT)


def assert_blamed(ranks, on, kind, culprit):
    """Each rank of `on` raises `kind` naming `culprit`, and then refuses calls. Returns when."""
    outcomes = ranks.outcomes(on)
    for error in [outcome.error for outcome in outcomes] + ranks.errors(reduce_once, on=on):
        assert type(error) is kind, error
        assert error.ranks == (culprit,), error
        assert f"rank {culprit} " in str(error)
    return [outcome.ended for outcome in outcomes]


def all_but(culprit, size=4):
    return [rank for rank in range(size) if rank != culprit]


def shut_down(rank):
    accel.shutdown()


class Samples(torch.utils.data.Dataset):
    """After the first few, a sample takes for ever: a worker then cannot see its parent die."""

    def __len__(self):
        return 100

    def __getitem__(self, index):
        time.sleep(600 * (index >= 6))
        with pytest.raises(accel.AccelError, match="forked"):
            dist.all_reduce(torch.ones(1))
        return index, os.getpid()


_loaders = []


def train_with_workers(rank):
    options = {"batch_size": 1, "num_workers": 2, "multiprocessing_context": "fork"}
    size, workers = dist.get_world_size(), set()
    for x in torch.utils.data.DataLoader(range(4), **options):  # these workers end
        dist.all_reduce(y := x.repeat(100_000), async_op=True).wait()
        assert y.unique() == size * x
    _loaders.append(iter(torch.utils.data.DataLoader(Samples(), **options)))
    for index in range(6):
        x, pid = next(_loaders[-1])
        dist.all_reduce(x)
        assert x == size * index
        workers.add(pid.item())
    return workers


def barrier(rank):
    dist.barrier()


def check_workers_hide_no_death(ranks):
    workers = set().union(*ranks.run(train_with_workers))
    *survivors, victim = range(ranks.size)
    try:
        ranks.signal(victim, signal.SIGKILL)
        killed = time.monotonic()
        errors = ranks.errors(barrier, on=survivors)
        assert time.monotonic() - killed < 3  # the timeout is 60
        assert {(type(error), error.ranks) for error in errors} == {
            (accel.PeerLostError, (victim,))
        }
    finally:
        for pid in workers:
            os.kill(pid, signal.SIGKILL)
