"""Facts about this machine."""

import contextlib
import hashlib
import os
import platform
import socket
from collections.abc import Collection
from pathlib import Path

#: Where /proc, /sys and /dev are.
ROOT = Path("/")


def usable_cores() -> Collection[int]:
    """The cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return range(os.cpu_count() or 1)


def processor() -> str:
    for line in read("proc/cpuinfo").splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def read(path: str | Path) -> str:
    """A file of the kernel's, or "" if it is missing or forbidden."""
    with contextlib.suppress(OSError):
        return (ROOT / path).read_text(errors="replace").strip()
    return ""


def has_pci_device(vendor: int, base_class: int) -> bool:
    """Whether such a card is plugged in, with or without a driver."""
    return any(
        read(device / "vendor") == f"{vendor:#06x}"
        and read(device / "class").startswith(f"{base_class:#04x}")
        for device in ROOT.glob("sys/bus/pci/devices/*")
    )


def identity() -> str:
    """The same for all processes under one kernel, in whatever container."""
    return read("proc/sys/kernel/random/boot_id") or socket.gethostname()


def network_namespace() -> str:
    """The same for processes that reach each other over loopback."""
    return f"{identity()}/{_namespace('net')}"


def device_namespace() -> str:
    """The same for processes that see the same devices. Containers and cgroups both hide some."""
    return f"{identity()}/{_namespace('mnt')}/{read('proc/self/cgroup')}"


def process_namespace() -> str:
    """The same for processes that know each other by their ids."""
    return f"{identity()}/{_namespace('pid')}"


def process_start(pid: int) -> str | None:
    """Tells a process from a later one with its id. None once it has ended, OSError if unknown."""
    try:
        status = (ROOT / f"proc/{pid}/stat").read_text(errors="replace")
    except (FileNotFoundError, ProcessLookupError):
        return None
    state, *fields = status.rpartition(")")[2].split() or ["X"]
    return None if state in "XZ" else fields[18]


def fingerprint(text: str) -> str:
    """Stands for an identity where every rank reads every other's."""
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _namespace(kind: str) -> str:
    with contextlib.suppress(OSError):
        return os.readlink(ROOT / "proc/self/ns" / kind)
    return socket.gethostname()
