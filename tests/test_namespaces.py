"""Jobs that torchrun starts on hosts that are network namespaces."""

import itertools
import json
import os
import sys
import time

import pytest

from commands import ROOT
from namespaces import Network
from namespaces_rank import DTYPES, MEASURED_BYTES, TIMEOUT, digest_of_everything
from ranks import PATIENCE, Ranks


class Job:
    def __init__(self, network, hosts, folder, *arguments):
        """One torchrun for each run of ranks on one host."""
        self._folder, self._size = folder, len(hosts)
        nodes = [(host, len(list(ranks))) for host, ranks in itertools.groupby(hosts)]
        self._launchers = [
            network.hosts[host].start(
                *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"),
                *(f"--nnodes={len(nodes)}", f"--node-rank={node}", "--master-addr=10.0.0.1"),
                *(ROOT / "tests/namespaces_rank.py", folder, *arguments),
                env=os.environ | {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"},
            )
            for node, (host, count) in enumerate(nodes)
        ]

    def go(self, name):
        (self._folder / name).touch()

    def reports(self, name, ranks=None):
        paths = [self._folder / f"{name}.{rank}" for rank in ranks or range(self._size)]
        deadline = time.monotonic() + PATIENCE
        while not all(path.exists() for path in paths):
            assert time.monotonic() < deadline
            assert ranks or all(launcher.poll() is None for launcher in self._launchers)
            time.sleep(0.02)
        return [json.loads(path.read_text()) for path in paths]


def tensors_sent(network, job, dtype):
    """By each host, in one all_reduce."""
    before = [host.bytes_sent() for host in network.hosts.values()]
    job.go(dtype)
    job.reports(dtype)
    after = [host.bytes_sent() for host in network.hosts.values()]
    return [(now - then) / MEASURED_BYTES for then, now in zip(before, after, strict=True)]


@pytest.mark.parametrize(
    ("hosts", "disaster", "numel"),
    [
        ("aabb", "cut", 10),
        ("aaaabbbb", "cut", 4_000_000),
        ("aaab", "kill a", 4_000_000),
        ("abab", "kill b", 10),
    ],
)
def test_bits_bytes_and_disasters(tmp_path, hosts, disaster, numel):
    """All in one job for each placement, because a job takes long to start."""
    limits = dict(zip(DTYPES, (1.1, 1.6), strict=True)) if hosts == "aaaabbbb" else {}
    with Network() as network:
        job = Job(network, hosts, tmp_path, str(numel), *limits)
        with Ranks(len(hosts), "shm") as one_host:
            digests = one_host.run(digest_of_everything)
        route = "all_reduce runs on shm+gloo\n  shm declined: the ranks are on 2 hosts"
        assert job.reports("bits") == [[route, digest] for digest in digests]

        for dtype, limit in limits.items():
            sent = tensors_sent(network, job, dtype)
            print(f"{dtype}: the hosts sent {sent[0]:.3f} and {sent[1]:.3f} tensors")
            assert all(1 <= tensors <= limit for tensors in sent)

        job.reports("looping")
        victim = None if disaster == "cut" else disaster[-1]
        struck = time.monotonic() if victim else network.cut()
        if victim:
            network.hosts[victim].kill()
        survivors = [rank for rank, host in enumerate(hosts) if host != victim]
        failures = job.reports("failure", survivors)
        for rank, (kind, culprits, when) in zip(survivors, failures, strict=True):
            print(f"rank {rank} blamed {culprits} after {when - struck:.1f} s")
            assert kind == "PeerLostError"
            assert {hosts[culprit] for culprit in culprits} == set(hosts) - {hosts[rank]}
            assert when - struck < TIMEOUT
