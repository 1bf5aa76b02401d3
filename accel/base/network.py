"""Ports, and keeping single-host jobs on the loopback interface."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator, Mapping

LOOPBACK = "127.0.0.1"

# The variables that accel has set on behalf of a single-host world.
_confining: dict[str, str] = {}


def find_available_port() -> int:
    """A TCP port that is free on this host now. Another process may still take it first."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        port: int = probe.getsockname()[1]
    return port


def unique_name() -> str:
    """For keys in a store that others use too."""
    return f"accel-{os.urandom(8).hex()}"


def is_loopback(host: str) -> bool:
    """By spelling alone: a host's own name may resolve to loopback here and not on its peers."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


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
    """Sets those of `variables` that the user has not, in place of any earlier confinement.

    It has to be the environment: that is all that torch's `new_group` will look at later.
    """
    for name, value in _confining.items():
        if os.environ.get(name) == value:
            del os.environ[name]
    _confining.clear()
    _confining.update({name: value for name, value in variables.items() if name not in os.environ})
    os.environ.update(_confining)


def is_confining(variable: str) -> bool:
    return variable in _confining


@contextlib.contextmanager
def confined(variables: Mapping[str, str]) -> Iterator[None]:
    """`confine` for the length of a block."""
    before = dict(_confining)
    confine(variables)
    try:
        yield
    finally:
        confine(before)
