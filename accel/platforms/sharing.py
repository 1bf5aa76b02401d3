"""Finds ranks that share one physical device, which libraries such as NCCL do not allow."""

import collections
from collections.abc import Sequence

from ..base import host
from .platform import Platform


def device_fingerprint(platform: Platform) -> str | None:
    """Returns a short hash that identifies the current device, or None if ranks may share it."""
    identity = platform.current_device_identity()
    return identity and host.fingerprint(identity)


def ranks_that_share(fingerprints: Sequence[str | None]) -> list[int]:
    """Returns the ranks on the first device that has more than one rank, or an empty list.

    `fingerprints` holds each rank's `device_fingerprint`, in rank order.
    """
    users = collections.Counter(filter(None, fingerprints))
    shared = next((device for device, count in users.items() if count > 1), None)
    return [rank for rank, device in enumerate(fingerprints) if shared and device == shared]
