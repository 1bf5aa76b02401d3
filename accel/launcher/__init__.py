"""What the launcher says about this process."""

import contextlib

from ..base import log
from ..errors import AccelError
from . import mpi, slurm, torchrun
from .info import LaunchInfo as LaunchInfo
from .info import integer
from .torchrun import launch_environment as launch_environment

# Innermost first: srun or mpiexec may start torchrun, and srun may start mpiexec's daemons.
_READERS = (torchrun.read, mpi.read_open_mpi, mpi.read_mpich, slurm.read)


def launch_info() -> LaunchInfo:
    """This process's place in the job, from torchrun, Open MPI, MPICH, Intel MPI or SLURM.

    Every field comes from the innermost launcher, except that MASTER_ADDR and MASTER_PORT always
    win. With no launcher, this process is the whole job.
    """
    for read in _READERS:
        if launch := read():
            _warn_if_overruled(launch)
            return launch
    torchrun.refuse_half_a_launch()
    return LaunchInfo()


def local_rank_in_adopted_world(rank: int, world_size: int) -> int:
    """Its ranks may have come from arguments, and have nothing to do with the launcher's."""
    announced = integer("LOCAL_RANK", least=0)
    if announced is not None:
        return announced
    with contextlib.suppress(AccelError):
        launch = launch_info()
        if (launch.rank, launch.world_size) == (rank, world_size):
            return launch.local_rank
    return rank


def _warn_if_overruled(launch: LaunchInfo) -> None:
    """Some clusters preset RANK=0 and WORLD_SIZE=1. Any other stale pair fails loudly."""
    if launch.launcher != "torchrun" or launch.world_size > 1 or launch.serves_store:
        return
    with contextlib.suppress(AccelError):
        outer = next(filter(None, (read() for read in _READERS[1:])), launch)
        if outer.world_size > 1:
            log.warn_once(
                "accel runs this process alone, because WORLD_SIZE=1 is set. To join the"
                f" {outer.world_size} ranks that {outer.launcher} started, unset RANK and"
                " WORLD_SIZE"
            )
