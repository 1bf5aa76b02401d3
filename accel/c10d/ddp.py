"""Provides a communication hook with which DistributedDataParallel reduces through accel."""

from collections.abc import Callable

import torch
from torch.distributed import GradBucket, ProcessGroup, Work

from ..collectives.plans import all_reduce_, perform
from ..comm.communicator import communicator_for
from ..ops import ReduceOp
from ..tensors import arguments

Hook = Callable[[ProcessGroup | None, GradBucket], torch.futures.Future[torch.Tensor]]


def ddp_hook(*, codec: str | None = None, deterministic: bool | None = None) -> Hook:
    """Returns a DDP communication hook that averages the gradients with accel.

    Use it as `model.register_comm_hook(group, ddp_hook())`, where `group` is the model's process
    group, or None for the default group. `codec` and `deterministic` mean what they do in
    `accel.all_reduce`.
    """
    arguments.check_deterministic(deterministic)
    arguments.parse_codec(codec, ReduceOp.MEAN, bool(deterministic))

    # DDP checks the hook's signature: it requires these annotations, and the name `bucket`.
    def accel_hook(
        group: ProcessGroup | None, bucket: GradBucket
    ) -> torch.futures.Future[torch.Tensor]:
        comm, options = communicator_for(group), (ReduceOp.MEAN, codec, deterministic)
        work: Work = perform(all_reduce_, comm, bucket.buffer(), True, *options, for_cpp=True)
        return work.get_future()

    return accel_hook
