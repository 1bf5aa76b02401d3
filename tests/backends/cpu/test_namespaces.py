"""Tests multi-host jobs that torchrun starts. Each host is a network namespace."""

import itertools
import json
import os
import sys
import time

import pytest

from support.commands import ROOT
from support.namespaces import Network
from support.namespaces_rank import DTYPES, MEASURED_BYTES, TIMEOUT, digest_of_everything
from support.ranks import TIMEOUT_SECONDS, Ranks

pytestmark = pytest.mark.slow

BETWEEN_HOSTS = {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}


class Job:
    def __init__(self, network, hosts, folder, *arguments):
        """Starts one torchrun agent for each stretch of consecutive ranks that share a host."""
        self._folder, self._size = folder, len(hosts)
        nodes = [(host, len(list(ranks))) for host, ranks in itertools.groupby(hosts)]
        self._launchers = [
            network.hosts[host].start(
                *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"),
                *(f"--nnodes={len(nodes)}", f"--node-rank={node}", "--master-addr=10.0.0.1"),
                *(ROOT / "tests/support/namespaces_rank.py", folder, *arguments),
                env=os.environ | BETWEEN_HOSTS,
            )
            for node, (host, count) in enumerate(nodes)
        ]

    def go(self, name):
        (self._folder / name).touch()

    def reports(self, name, ranks=None):
        paths = [self._folder / f"{name}.{rank}" for rank in ranks or range(self._size)]
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not all(path.exists() for path in paths):
            assert time.monotonic() < deadline
            assert ranks or all(launcher.poll() is None for launcher in self._launchers)
            time.sleep(0.02)
        return [json.loads(path.read_text()) for path in paths]


def tensors_sent(network, job, dtype):
    """Returns the bytes that each host sends in one all_reduce, divided by the tensor's size."""
    before = [host.bytes_sent() for host in network.hosts.values()]
    job.go(dtype)
    job.reports(dtype)
    after = [host.bytes_sent() for host in network.hosts.values()]
    return [(now - then) / MEASURED_BYTES for then, now in zip(before, after, strict=True)]


@pytest.mark.parametrize(
    ("hosts", "failure", "numel"),
    [
        ("aabb", "cut", 10),
        ("aaaabbbb", "cut", 4_000_000),
        ("aaab", "kill a", 4_000_000),
        ("abab", "kill b", 10),
    ],
)
def test_results_traffic_and_failures(tmp_path, hosts, failure, numel):
    """Checks the results, the traffic and a failure in one job, because a job is slow to start."""
    limits = dict(zip(DTYPES, (1.1, 1.6), strict=True)) if hosts == "aaaabbbb" else {}
    with Network() as network:
        job = Job(network, hosts, tmp_path, str(numel), *limits)
        with Ranks(len(hosts), "shm") as one_host:
            digests = one_host.run(digest_of_everything)
        explanation = "all_reduce runs on shm+gloo\n  shm declined: the ranks are on 2 hosts"
        assert job.reports("bits") == [[explanation, digest] for digest in digests]

        for dtype, limit in limits.items():
            sent = tensors_sent(network, job, dtype)
            print(f"{dtype}: the hosts sent {sent[0]:.3f} and {sent[1]:.3f} tensors")
            assert all(1 <= tensors <= limit for tensors in sent)

        job.reports("looping")
        victim = None if failure == "cut" else failure[-1]
        struck = time.monotonic() if victim else network.cut()
        if victim:
            network.hosts[victim].kill()
        survivors = [rank for rank, host in enumerate(hosts) if host != victim]
        failures = job.reports("failure", survivors)
        for rank, (kind, culprits, when) in zip(survivors, failures, strict=True):
            print(f"rank {rank} blamed {culprits} after {when - struck:.1f} s")
            assert kind == "PeerLostError"
            others = {other for other, host in enumerate(hosts) if host != hosts[rank]}
            assert culprits
            assert set(culprits) <= others if victim else set(culprits) == others
            assert when - struck < TIMEOUT


OVER_A_SLOW_LINK = """
import os, signal, subprocess, torch, accel
accel.init(timeout=100)
rank, tensor = accel.init(timeout=4).rank, torch.zeros(1 << 20)
if rank == 1:  # stopped for most of the timeout, with data on its way
    script = "sleep 0.3; kill -STOP {0}; sleep 2.7; kill -CONT {0}".format(os.getpid())
    subprocess.Popen(["sh", "-c", script])
accel.broadcast_(tensor[: 1 << 19])
accel.barrier()
assert accel.broadcast_(tensor + 1 - rank).all()  # rank 0 is gone long before this has arrived
accel.shutdown()
"""


def test_a_slow_link_with_a_paused_rank_or_an_early_leaver_is_no_failure():
    with Network() as network:
        ranks = []
        for rank, host in enumerate(network.hosts.values()):
            host.throttle("20mbit")
            place = {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_PORT": "29500"}
            environment = os.environ | place | {"MASTER_ADDR": "10.0.0.1"} | BETWEEN_HOSTS
            ranks.append(host.start(sys.executable, "-c", OVER_A_SLOW_LINK, env=environment))
        assert [rank.wait(TIMEOUT_SECONDS) for rank in ranks] == [0, 0]
