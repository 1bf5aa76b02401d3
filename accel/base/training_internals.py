"""Wraps the private parts of autograd, DDP and FSDP2 that let accel reduce gradients itself."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel


def can_take_gradients_early(loss: Tensor, parameters: Iterable[Tensor]) -> bool:
    """Returns whether each `.grad` is final, and of no further use, once autograd has written it.

    A parameter's hook may read other gradients. A node that is written in Python may run a backward
    pass of its own, as checkpointing does, and so add to them.
    """
    if any(each._backward_hooks or each._post_accumulate_grad_hooks for each in parameters):
        return False
    seen, nodes = set(), [loss.grad_fn]
    while nodes:
        if isinstance(node := nodes.pop(), BackwardCFunction):
            return False
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
    return True


@contextlib.contextmanager
def silenced(ddp: DistributedDataParallel) -> Iterator[None]:
    """Keeps `ddp` from communicating within the block. All ranks call this together."""
    # Its next forward would otherwise do these two, and a rank may have none to make.
    ddp.reducer._rebuild_buckets()
    syncs_buffers, ddp.require_forward_param_sync = ddp.require_forward_param_sync, False
    try:
        with ddp.no_sync():
            yield
    finally:
        ddp.require_forward_param_sync = syncs_buffers


class Unit:
    """The parameters that FSDP2 gathers and reduces together."""

    def __init__(self, inner: Any) -> None:
        self._inner = inner
        self._trained = [each for each in inner.fsdp_params if each.sharded_param.requires_grad]
        #: The trainable parameters, as the DTensors that the optimizer has.
        self.parameters: list[Any] = [each.sharded_param for each in self._trained]

    @property
    def group(self) -> ProcessGroup:
        group: ProcessGroup = self._inner.mesh_info.shard_process_group
        return group

    def take_gradients(self) -> list[Tensor | None]:
        """Removes the whole gradients that autograd has made, and returns them."""
        gradients = []
        for each in self._trained:
            whole = getattr(each, "_unsharded_param", None)
            gradients.append(None if whole is None else whole.grad)
            if whole is not None:
                whole.grad = None
        return gradients

    @contextlib.contextmanager
    def calling(self, callback: Callable[[], None]) -> Iterator[None]:
        """Runs `callback` whenever FSDP2 is about to reduce this unit's gradients."""
        original = self._inner.post_backward

        def post_backward(*unused: object) -> None:
            callback()
            original()

        self._inner.post_backward = post_backward
        try:
            yield
        finally:
            del self._inner.post_backward


def fsdp_units(model: nn.Module) -> list[Unit]:
    # A program that uses FSDP2 has imported it, which takes a second.
    fsdp = sys.modules.get("torch.distributed.fsdp")
    states = [
        m._get_fsdp_state() for m in model.modules() if fsdp and isinstance(m, fsdp.FSDPModule)
    ]
    # Older torch has one group of parameters for each state.
    found = (getattr(s, "_fsdp_param_groups", None) or [s._fsdp_param_group] for s in states)
    return [Unit(each) for each in dict.fromkeys(g for groups in found for g in groups) if each]


def fsdp_roots(model: nn.Module) -> list[Any]:
    """Returns the outermost modules of `model` that FSDP2 has. Call it only if there are some."""
    if isinstance(model, sys.modules["torch.distributed.fsdp"].FSDPModule):
        return [model]
    return [root for child in model.children() for root in fsdp_roots(child)]
