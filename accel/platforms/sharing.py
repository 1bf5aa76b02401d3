"""Finds ranks that use one and the same device."""

import collections
from collections.abc import Sequence

from ..base import host
from .platform import Platform


def device_fingerprint(platform: Platform) -> str | None:
    identity = platform.current_device_identity()
    return identity and host.fingerprint(identity)


def ranks_that_share(fingerprints: Sequence[str | None]) -> list[int]:
    """Those on the first device that has more than one."""
    users = collections.Counter(filter(None, fingerprints))
    shared = next((device for device, count in users.items() if count > 1), None)
    return [rank for rank, device in enumerate(fingerprints) if shared and device == shared]
