"""mpiexec, which gives ranks but no address: on one host, the ranks work one out."""

import os

from ..base import host
from ..base.network import LOOPBACK
from .info import LaunchInfo, integer, local_rank, master_port, place, text


def read_open_mpi() -> LaunchInfo | None:
    variables = [f"OMPI_COMM_WORLD_{part}" for part in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    return _read("openmpi", *variables, job=text("PMIX_NAMESPACE"))


def read_mpich() -> LaunchInfo | None:
    """Intel MPI has the same launcher."""
    if text("MPI_LOCALRANKID") is None and text("PMI_RANK") == text("SLURM_PROCID"):
        return None  # `srun --mpi=pmi2` sets the same variables, and knows more
    return _read("mpich", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS", job=None)


def _read(
    name: str,
    rank_variable: str,
    size_variable: str,
    local_rank_variable: str,
    local_size_variable: str,
    *,
    job: str | None,
) -> LaunchInfo | None:
    found = place(rank_variable, size_variable)
    if found is None:
        return None
    rank, size = found
    local_size = integer(local_size_variable, least=1)
    one_host = local_size == size
    # With a port of the user's choice, the ranks need have no ancestor in common.
    if job is None and one_host and text("MASTER_PORT") is None:
        job = str(_launching_process(rank_variable))
    return LaunchInfo(
        rank=rank,
        world_size=size,
        local_rank=local_rank(local_rank_variable, default=rank),
        local_world_size=local_size,
        master_addr=text("MASTER_ADDR") or (LOOPBACK if one_host else None),
        master_port=master_port(job),
        launcher=name,
        attempt=job or "0",
    )


def _launching_process(rank_variable: str) -> int:
    """The nearest ancestor that is not itself part of a rank, as a wrapper script is."""
    pid = os.getppid()
    while f"\0{rank_variable}=" in "\0" + host.read(f"proc/{pid}/environ"):
        status = host.read(f"proc/{pid}/stat").rpartition(")")[2].split()
        if not status:
            break
        pid = int(status[1])
    return pid
