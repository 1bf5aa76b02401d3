"""Opens ports, and keeps single-host jobs on the loopback interface.

To "confine" a job is to set environment variables, such as NCCL_SOCKET_IFNAME=lo, that make a
communication library use only the loopback interface.
"""

import contextlib
import ipaddress
import os
import random
import re
import socket
from collections.abc import Iterator, Mapping

LOOPBACK = "127.0.0.1"
# From 32768 up, the kernel may give a free port to any new connection, and a starting job makes
# many. The ports from 29400 are torch's defaults.
_UNASSIGNED_PORTS = range(20000, 29400)

# The environment variables that `confine` has set, with their values.
_confining: dict[str, str] = {}


def find_available_port() -> int:
    """Returns a TCP port that is free on this host. Another process may still bind it first."""
    for port in random.SystemRandom().sample(_UNASSIGNED_PORTS, 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("", port))
            return port
    raise OSError(f"found no free port from {_UNASSIGNED_PORTS[0]} to {_UNASSIGNED_PORTS[-1]}")


def unique_name() -> str:
    """Returns a random name, for keys that must not collide with others in a shared store."""
    return f"accel-{os.urandom(8).hex()}"


def is_loopback(host: str) -> bool:
    """Returns whether `host` is "localhost" or a literal loopback address.

    Names are not resolved, because a host's own name may resolve to loopback on that host and to a
    real address on its peers.
    """
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def host_problem(host: str) -> str | None:
    """Returns what is wrong with how `host` is written, as the rest of a sentence, or None."""
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(host)
        return None
    if re.fullmatch(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?", host):
        return None
    if re.search(r":\d+/?$", host):
        return "must be a host's name or address alone, without a scheme or a port"
    return "is not a host's name or address"


def own_loopback() -> str:
    """Returns a loopback address that this host has, which is IPv6's only if it lacks IPv4's."""
    try:
        with socket.socket() as probe:
            probe.bind((LOOPBACK, 0))
    except OSError:
        return "::1"
    return LOOPBACK


def listen(host: str, port: int) -> socket.socket:
    """Listens on `host` if it is a loopback address, and otherwise on every interface."""
    if is_loopback(host):
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(
        ("", port), family=family, dualstack_ipv6=both, backlog=socket.SOMAXCONN
    )


def confine(variables: Mapping[str, str]) -> None:
    """Sets the loopback `variables` in the environment, except those that the user has set.

    First removes what the previous call set, so `confine({})` undoes the confinement. This must use
    the environment, because a later `dist.new_group` reads its interface from nowhere else.
    """
    for name, value in _confining.items():
        if os.environ.get(name) == value:
            del os.environ[name]
    _confining.clear()
    _confining.update({name: value for name, value in variables.items() if name not in os.environ})
    os.environ.update(_confining)


def is_confining(variable: str) -> bool:
    """Returns whether `confine`, rather than the user, set this environment variable."""
    return variable in _confining


@contextlib.contextmanager
def confined(variables: Mapping[str, str]) -> Iterator[None]:
    """Applies `confine(variables)` within the block, then restores the previous confinement."""
    before = dict(_confining)
    confine(variables)
    try:
        yield
    finally:
        confine(before)
