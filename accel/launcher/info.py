"""The description of a launch, and what every launcher's reader needs to fill it in."""

import os
import zlib
from dataclasses import dataclass

from ..errors import AccelError

# Below the range from which Linux hands out ports of its own accord.
_JOB_PORTS = range(20000, 29000)
_CUSTOMARY_PORT = 29500


@dataclass(frozen=True)
class LaunchInfo:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    #: None if the launcher does not say.
    local_world_size: int | None = 1
    master_addr: str | None = None
    master_port: int | None = None
    #: "torchrun", "openmpi", "mpich", "slurm" or None.
    launcher: str | None = None
    #: Whether the launcher itself serves the rendezvous store, rather than rank 0.
    serves_store: bool = False
    #: Tells this job's keys in the store from another's, or from its own before a restart.
    attempt: str = "0"


def text(*variables: str) -> str | None:
    """The first of these variables that is set."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in variables)), None)


def integer(variable: str, least: int) -> int | None:
    value = text(variable)
    if value is None:
        return None
    if not value.isdecimal() or int(value) < least:
        raise AccelError(f"{variable}={value!r} must be a whole number, at least {least}")
    return int(value)


def place(rank_variable: str, size_variable: str) -> tuple[int, int] | None:
    """The rank and the world's size, if both are set."""
    rank, size = integer(rank_variable, least=0), integer(size_variable, least=1)
    if rank is None or size is None:
        return None
    if rank >= size:
        raise AccelError(f"{rank_variable}={rank} must be less than {size_variable}={size}")
    return rank, size


def local_rank(variable: str, default: int) -> int:
    announced = integer(variable, least=0)
    return default if announced is None else announced


def master_port(job: str | None) -> int:
    """MASTER_PORT, or else one that all of a job's ranks work out alike."""
    announced = integer("MASTER_PORT", least=0)
    if announced is not None:
        return announced
    return _JOB_PORTS[zlib.crc32(job.encode()) % len(_JOB_PORTS)] if job else _CUSTOMARY_PORT
