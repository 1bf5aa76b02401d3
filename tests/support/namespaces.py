"""Two hosts on this machine, each with its own network, processes and shared memory."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

from support.commands import missing, require

_UNSHARE = ["unshare", "--net", "--pid", "--ipc", "--fork", "--kill-child", "--mount-proc"]
_RECEIVE_BUFFERS = "/proc/sys/net/ipv4/tcp_rmem"
_BOOT = "mount -t tmpfs none /dev/shm && ip link set lo up && echo up && exec sleep infinity"


class Host:
    def __init__(self, address):
        self.address, self._started = address, []
        self._keeper = subprocess.Popen([*_UNSHARE, "sh", "-c", _BOOT], stdout=subprocess.PIPE)
        with self._keeper.stdout as output:
            assert output.readline() == b"up\n"
        self.pid = next(
            int(status.parent.name)
            for status in Path("/proc").glob("[0-9]*/status")
            if f"\nPPid:\t{self._keeper.pid}\n" in _read(status)
        )

    def ip(self, *arguments):
        command = ["nsenter", "--target", str(self.pid), "--net", "ip", *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def start(self, *command, **options):
        spaces = ["--net", "--pid", "--ipc", "--mount"]
        # Behind a shell, because nsenter stops for good when its child is stopped.
        shell = ["sh", "-c", '"$@"; exit $?', "sh"]
        entering = ["nsenter", "--target", str(self.pid), *spaces, *shell, *command]
        self._started.append(subprocess.Popen(entering, **options))
        return self._started[-1]

    def throttle(self, rate):
        """Limits the host's bandwidth, and shrinks its receive buffers.

        Small buffers fill quickly when a rank stops reading.
        """
        shape = f"tc qdisc add dev eth0 root tbf rate {rate} burst 64k latency 50ms"
        if self.start(
            "sh", "-c", f"{shape} && echo 4096 131072 262144 > {_RECEIVE_BUFFERS}"
        ).wait():
            missing("the right to shape traffic")

    def bytes_sent(self):
        """Returns the bytes that the host has sent, including all headers."""
        return json.loads(self.ip("-s", "-j", "link", "show", "eth0"))[0]["stats64"]["tx"]["bytes"]

    def kill(self):
        """Kills the PID namespace's first process, which ends all of its other processes."""
        if self._keeper.poll() is None:
            os.kill(self.pid, signal.SIGKILL)
        for process in (*self._started, self._keeper):
            process.wait()


class Network:
    """Two hosts, "a" and "b", joined by a veth pair."""

    def __enter__(self):
        for program in ("ip", "nsenter", "unshare"):
            require(program)
        cable = "ip link add eth0 type veth peer name eth1"
        if subprocess.run([*_UNSHARE, *cable.split()], capture_output=True).returncode:
            missing("the right to make namespaces and veth devices")
        a, b = Host("10.0.0.1"), Host("10.0.0.2")
        self.hosts = {"a": a, "b": b}
        a.ip("link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", str(b.pid))
        for host in (a, b):
            host.ip("address", "add", f"{host.address}/24", "dev", "eth0")
            host.ip("link", "set", "eth0", "up")
        return self

    def cut(self):
        """Silently drops all packets between the hosts from now on. Returns the time."""
        for host, other in zip(self.hosts.values(), reversed(self.hosts.values()), strict=True):
            nowhere = ["lladdr", "02:00:00:00:00:99", "nud", "permanent"]
            host.ip("neighbour", "replace", other.address, "dev", "eth0", *nowhere)
        return time.monotonic()

    def __exit__(self, *exception):
        for host in self.hosts.values():
            host.kill()


def _read(path):
    try:
        return path.read_text()
    except OSError:
        return ""
