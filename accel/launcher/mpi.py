"""Reads the environment variables that mpiexec sets.

mpiexec provides ranks but no master address. If all ranks are on one host, they use the loopback
address and derive a port from the job's id. Across hosts, the user must set MASTER_ADDR.
"""

import os
from collections.abc import Sequence

from ..base import host
from ..base.network import LOOPBACK
from .info import LaunchInfo, integer, local_rank, master_port, place, text


def read_open_mpi() -> LaunchInfo | None:
    variables = [f"OMPI_COMM_WORLD_{part}" for part in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")]
    return _read("openmpi", variables, job=text("PMIX_NAMESPACE"))


def read_mpich() -> LaunchInfo | None:
    """Reads the variables of MPICH's mpiexec, which Intel MPI also uses."""
    if text("MPI_LOCALRANKID") is None and text("PMI_RANK") == text("SLURM_PROCID"):
        # `srun --mpi=pmi2` also sets PMI_RANK. Leave it to the SLURM reader, which finds an
        # address.
        return None
    return _read("mpich", ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"], job=None)


def _read(name: str, variables: Sequence[str], *, job: str | None) -> LaunchInfo | None:
    rank_variable, size_variable, local_rank_variable, local_size_variable = variables
    found = place(rank_variable, size_variable)
    if found is None:
        return None
    rank, size = found
    local_size = integer(local_size_variable, least=1)
    one_host = local_size == size
    # Without a job id, use the launcher's process id, which all ranks on a host share. Skip this if
    # the user set MASTER_PORT: the ranks may then have no common ancestor, and would disagree.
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
    """Returns the id of the launcher's process: the nearest ancestor without `rank_variable`.

    Ancestors that have the variable, such as wrapper scripts, belong to a single rank.
    """
    pid = os.getppid()
    while f"\0{rank_variable}=" in "\0" + host.read(f"proc/{pid}/environ"):
        status = host.read(f"proc/{pid}/stat").rpartition(")")[2].split()
        if not status:
            break
        pid = int(status[1])
    return pid
