"""What the launcher says about this process."""

import os
from dataclasses import dataclass

from .errors import AccelError


@dataclass(frozen=True)
class LaunchInfo:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    #: None if the launcher does not say.
    local_world_size: int | None = 1
    master_addr: str | None = None
    master_port: int | None = None
    #: Whether the launcher itself serves the rendezvous store, rather than rank 0.
    serves_store: bool = False
    #: Tells a restarted job's keys in that store from the failed one's.
    attempt: str = "0"


def launch_info() -> LaunchInfo:
    """Reads torchrun's variables. Without them, this process is the whole job."""
    world_size = _integer("WORLD_SIZE", least=1)
    rank = _integer("RANK", least=0)
    if world_size is None:
        if rank:
            raise AccelError(f"RANK={rank} is set but WORLD_SIZE is not")
        return LaunchInfo()
    if rank is None and world_size > 1:
        raise AccelError(f"WORLD_SIZE={world_size} is set but RANK is not")
    rank = rank or 0
    if rank >= world_size:
        raise AccelError(f"RANK={rank} must be less than WORLD_SIZE={world_size}")
    return LaunchInfo(
        rank=rank,
        world_size=world_size,
        local_rank=announced_local_rank(default=rank),
        local_world_size=_integer("LOCAL_WORLD_SIZE", least=1),
        master_addr=os.environ.get("MASTER_ADDR") or None,
        master_port=_integer("MASTER_PORT", least=0),
        serves_store=os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        attempt=os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"),
    )


def announced_local_rank(default: int) -> int:
    local_rank = _integer("LOCAL_RANK", least=0)
    return default if local_rank is None else local_rank


def launch_environment(rank: int, world_size: int, host: str, port: int) -> dict[str, str]:
    """What torchrun would set for one rank of a single-host job whose store is already served."""
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(world_size),
        "LOCAL_WORLD_SIZE": str(world_size),
        "MASTER_ADDR": host,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def _integer(variable: str, least: int) -> int | None:
    value = os.environ.get(variable, "").strip()
    if not value:
        return None
    if not value.isdecimal() or int(value) < least:
        raise AccelError(f"{variable}={value!r} must be a whole number, at least {least}")
    return int(value)
