"""A communication hook for DistributedDataParallel."""

from collections.abc import Callable

import torch
from torch.distributed import GradBucket, ProcessGroup, Work

from ..collectives.plans import all_reduce_, perform
from ..comm.communicator import communicator_for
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
        comm, options = communicator_for(group), (ReduceOp.MEAN, codec, deterministic)
        work: Work = perform(all_reduce_, comm, bucket.buffer(), True, *options, for_cpp=True)
        return work.get_future()

    return accel_hook
