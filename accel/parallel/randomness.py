"""Seeds the random generators for each micro-batch, and restores them afterwards."""

import contextlib
import hashlib
import random
from collections.abc import Iterator

import numpy as np
import torch


def draw_seed() -> int:
    return int(torch.randint(1 << 62, (), device="cpu"))


@contextlib.contextmanager
def restoring(device: torch.device) -> Iterator[None]:
    """Undoes the block's draws, whose number depends on the rank's share of the micro-batches."""
    states, devices = (random.getstate(), np.random.get_state()), [device] * (device.type != "cpu")
    try:
        with torch.random.fork_rng(devices, device_type=device.type):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def seed_all(seed: int, index: int, device: torch.device) -> None:
    """Seeds Python's generator, NumPy's, and torch's for the CPU and for `device`."""
    mixed = int.from_bytes(hashlib.sha256(f"{seed} {index}".encode()).digest()[:7], "little")
    random.seed(mixed)
    np.random.seed(mixed % 2**32)
    torch.default_generator.manual_seed(mixed)
    if device.type != "cpu":
        module = torch.get_device_module(device)
        with getattr(module, "device", contextlib.nullcontext)(device.index):
            # torch asks a vendor's package only for the second.
            (getattr(module, "manual_seed", None) or module.manual_seed_all)(mixed)
