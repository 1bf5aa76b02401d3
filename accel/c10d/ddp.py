"""A communication hook for DistributedDataParallel."""

from collections.abc import Callable

import torch
from torch.distributed import GradBucket, ProcessGroup

from ..collectives import plans
from ..comm import work
from ..comm.communicator import communicator_for
from ..comm.local_errors import NotifyPeersOnError
from ..ops import ReduceOp
from ..tensors import arguments

Hook = Callable[[ProcessGroup | None, GradBucket], torch.futures.Future[torch.Tensor]]


def ddp_hook(*, codec: str | None = None, deterministic: bool | None = None) -> Hook:
    """A hook that averages gradients with accel: `model.register_comm_hook(group, ddp_hook())`.

    `group` is the model's, or None for the world. The options are those of `all_reduce`.
    """
    arguments.check_deterministic(deterministic)
    arguments.parse_codec(codec, ReduceOp.MEAN, bool(deterministic))

    # DDP insists on these annotations, and on the name `bucket`.
    def accel_hook(
        group: ProcessGroup | None, bucket: GradBucket
    ) -> torch.futures.Future[torch.Tensor]:
        comm, gradients = communicator_for(group), bucket.buffer()
        with NotifyPeersOnError(comm, gradients, async_op=True):
            plan = plans.all_reduce_(comm, gradients, ReduceOp.MEAN, codec, deterministic)
        return work.start(comm, plan, for_cpp=True).get_future()

    return accel_hook
