"""Implements `micro_batches`: gradient accumulation whose bits do not depend on the ranks' number.

The ranks exchange a report when they enter the block and when they leave it, and with FSDP2 also
around each pass. So whatever goes wrong on one raises on all, before any `.grad` has changed.
"""

import contextlib
import zlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel

from ..base import training_internals
from ..collectives import api
from ..comm.communicator import Communicator, communicator_for
from ..errors import AccelError
from ..tensors import numerics
from ..tensors.arguments import check_whole_number
from ..tensors.float_mode import DefaultFloatMode
from . import hazards, randomness
from .agreement import Agreement
from .replicated import Replicated, gradient_dtype
from .sharded import Sharded
from .spares import Spares

_MOST_MICRO_BATCHES = 1 << 24


class Step:
    """Yields this rank's indices, and takes their losses. `micro_batches` makes it."""

    def __init__(
        self, agreement: Agreement, sums: Replicated | Sharded, count: int, seed: int
    ) -> None:
        self._agreement, self._sums, self._count, self._seed = agreement, sums, count, seed
        self._losses: dict[int, Tensor] = {}
        self._index: int | None = None
        self._loss: Tensor | None = None
        self._is_started = self._is_closed = False

    @property
    def loss(self) -> Tensor:
        """The mean of all ranks' losses, once the block has ended."""
        if self._loss is None:
            raise AccelError("the mean loss exists only once the block has ended without an error")
        return self._loss

    def __iter__(self) -> Iterator[int]:
        if self._is_started or self._is_closed:
            raise AccelError("a step has one loop, which must be inside its block")
        self._is_started = True
        for index in self._sums.indices:
            randomness.seed_all(self._seed, index, self._sums.device)
            self._index = index
            yield index
            if index not in self._losses:
                raise AccelError(f"step.backward was not called for micro-batch {index}")

    def backward(self, loss: Tensor) -> None:
        """Runs the backward pass of the current micro-batch. Do not divide `loss` by the count."""
        if self._index is None or self._is_closed:
            raise AccelError("call step.backward once in each turn of `for index in step`")
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
            found = f"{loss.dtype} {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
            raise TypeError(f"the loss must be a tensor of one floating-point value, not {found}")
        index, self._index = self._index, None
        self._sums.backward(loss, index)
        self._losses[index] = loss.detach().reshape(())

    @torch.no_grad()
    def _means(self) -> tuple[list[tuple[Any, Tensor]], Tensor]:
        """Returns each used parameter with its mean gradient, and the mean loss."""
        if len(self._losses) < len(self._sums.indices):
            done = f"{len(self._losses)} of its {len(self._sums.indices)} micro-batches"
            raise AccelError(f"this rank left micro_batches after {done}")
        self._agreement.on("the end")
        # One table carries the losses, whether any is float64, and which parameters were used.
        used_here = self._sums.used
        table = torch.zeros(self._count + 1 + len(used_here), dtype=torch.float64, device="cpu")
        losses, is_wide, used = table.split([self._count, 1, len(used_here)])
        if self._losses:
            mine = torch.stack(list(self._losses.values())).cpu()
            losses[list(self._losses)] = mine.double()
            is_wide.fill_(mine.dtype is torch.float64)
        used.copy_(torch.tensor(used_here, device="cpu"))
        api.all_reduce_(table, group=self._agreement.comm.group)
        loss = numerics.pairwise_sum(losses if is_wide else losses.float()) / self._count
        means = []
        for parameter, total in self._sums.totals(used.bool().tolist()):
            with DefaultFloatMode():
                total.div_(numerics.divisor(self._count, total))
                means.append((parameter, _as_gradient(total, parameter)))
        return means, loss.to(self._sums.device)


@contextlib.contextmanager
def micro_batches(
    model: nn.Module, count: int, *, seed: int | None = None, group: ProcessGroup | None = None
) -> Iterator[Step]:
    """Adds the mean gradient of `count` micro-batches to each `.grad`. All ranks must call this.

        with micro_batches(model, count, seed=number) as step:
            for index in step:
                step.backward(loss_of(model(batch[index])))

    The bits are the same on any number of ranks. `model` is a plain module, or has DDP or FSDP2,
    whose group is then the default for `group`. The random generators are seeded by `seed` and the
    index, so give each step its own. Without one, rank 0 draws it from torch's generator.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    ddps = [module for module in model.modules() if isinstance(module, DistributedDataParallel)]
    units = training_internals.fsdp_units(model)
    own = [*(ddp.process_group for ddp in ddps), *(unit.group for unit in units)]
    agreement = Agreement(communicator_for(own[0] if own and group is None else group))
    with agreement.reporting():
        check_whole_number("count", count, 1, _MOST_MICRO_BATCHES)
        if seed is not None:
            check_whole_number("seed", seed, -(1 << 64), 1 << 64)
        _check_wrappers(agreement.comm, ddps, own)
        sums = _sums_for(agreement, model, units, count)
        found = agreement.on(
            "the start", "count", "seed", "parameters", **_describe(sums, count, seed)
        )
        hazards.compare(agreement.comm, found)

        step = Step(agreement, sums, count, found[0]["first seed"])
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, step, "_is_closed", True)
            for ddp in ddps:
                stack.enter_context(training_internals.silenced(ddp))
            stack.enter_context(sums.collecting())
            stack.enter_context(randomness.restoring(sums.device))
            stack.enter_context(hazards.watching_buffers(model))
            yield step
        means, loss = step._means()
        agreement.on("the sums")
    with torch.no_grad():
        for parameter, mean in means:
            parameter.grad = mean if parameter.grad is None else _added(parameter.grad, mean)
    step._loss = loss


def _check_wrappers(
    comm: Communicator, ddps: list[DistributedDataParallel], own: list[ProcessGroup]
) -> None:
    if any(ddp.static_graph for ddp in ddps):
        raise ValueError("micro_batches cannot take over the gradients of DDP with static_graph")
    for group in set(own) - {comm.group}:
        if (group.rank(), group.size()) != (comm.rank, comm.size):
            ranks = dist.get_process_group_ranks(group)
            raise ValueError(f"group must have the ranks of the model's own group: {ranks}")


def _sums_for(
    agreement: Agreement, model: nn.Module, units: list[training_internals.Unit], count: int
) -> Replicated | Sharded:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not parameters:
        raise ValueError("the model has no parameter that requires a gradient")
    if not units:
        if any(hasattr(parameter, "to_local") for parameter in parameters):
            raise ValueError("micro_batches takes DTensor parameters only from FSDP2")
        return Replicated(agreement.comm, parameters, count, Spares(model))
    sums = Sharded(agreement, model, units, count)
    if len(sums.parameters) != len(parameters):
        raise ValueError("FSDP2 must have all the parameters: call fully_shard on the whole model")
    hazards.watch_optimizers()
    return sums


def _describe(sums: Replicated | Sharded, count: int, seed: int | None) -> dict[str, Any]:
    layout = zlib.crc32(str([(each.shape, each.dtype) for each in sums.parameters]).encode())
    return hazards.describe(sums.device) | {
        "count": count,
        "seed": seed,
        "first seed": randomness.draw_seed() if seed is None else seed,
        "parameters": f"{len(sums.parameters)} with checksum {layout:08x}",
    }


def _as_gradient(mean: Tensor, parameter: Any) -> Tensor:
    """Rounds the flat `mean`, and gives it the form of `parameter`."""
    local = parameter.to_local() if hasattr(parameter, "to_local") else parameter
    dtype = gradient_dtype(parameter)
    # A complex view needs an even offset, which a part of a pack may lack.
    values = (
        mean.to(local.device, dtype.to_real(), copy=dtype.is_complex).view(dtype).view(local.shape)
    )
    if local is not parameter:
        layout = {"shape": parameter.shape, "stride": parameter.stride()}
        mesh, placements = parameter.device_mesh, parameter.placements
        return type(parameter.data).from_local(values, mesh, placements, **layout)  # type: ignore[no-any-return]
    return (
        values
        if parameter.is_contiguous()
        else torch.empty_like(parameter, dtype=dtype).copy_(values)
    )


def _added(gradient: Tensor, mean: Tensor) -> Tensor:
    return mean.add_(gradient) if gradient.is_sparse else gradient.add_(mean)
