"""The order of matmuls and transfers in each of the four passes. Autograd sees none of it.

Every matmul writes to `out=`, which also keeps autocast away. A weight's gradient is one matmul
over the whole sequence, so it is accumulated in float32 and rounded once. Memory is taken
before the ranks agree, while one that has too little can still refuse the call.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..base.torch_internals import hidden_from_checkpointing
from ..comm.communicator import Communicator
from ..comm.transfers import SequenceSpec, Transfers, transfers_for
from ..errors import AccelError, PlatformError
from ..tensors import arguments
from . import checks, products

# Trying a smaller block would make malloc give back pages that the results could have reused.
_LARGEST_ON_THE_HEAP = 32 << 20


@hidden_from_checkpointing
def leading(comm: Communicator, fuse: bool, x: Tensor, ws: Sequence[Tensor]) -> list[Tensor]:
    with checks.notify_peers_on_error(comm):
        part = _rows(x)
        outs = [x.new_empty(comm.size * x.shape[0], *x.shape[1:-1], w.shape[1]) for w in ws]
        _try_the_memory(comm, x)
    with _agreed(comm, checks.LEADING, x, fuse, outs) as transfers:
        products.multiply_arrivals(*transfers.gather(part), ws, list(map(_rows, outs)))
    return outs


@hidden_from_checkpointing
def trailing(comm: Communicator, fuse: bool, x: Tensor, w: Tensor) -> Tensor:
    with checks.notify_peers_on_error(comm):
        out = x.new_empty(*arguments.scattered_shape(x.shape, comm.size)[:-1], w.shape[1])
        multiply = products.sum_of_products([_rows(x)], [w])
        _try_the_memory(comm, out)
    with _agreed(comm, checks.TRAILING, out, fuse, [out]) as transfers:
        transfers.sum(multiply, _rows(out))()
    return out


@hidden_from_checkpointing
def leading_backward(
    comm: Communicator,
    fuse: bool,
    x: Tensor,
    ws: Sequence[Tensor],
    gradients: Sequence[Tensor],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Each transfer hides behind the matmuls for the other gradient."""
    with checks.notify_peers_on_error(comm):
        part, gradients = _rows(x), [_rows(gradient.to_dense()) for gradient in gradients]
        for_x, *for_ws = results = _room_for_gradients(x, ws, wanted)
        gathers = any(wanted[1:])
        _try_the_memory(comm, x, wanted[0] + gathers)
    with _agreed(comm, checks.leading_backward(wanted), x, fuse, results) as transfers:
        if gathers:
            whole, spans = transfers.gather(part)
        if for_x is not None:
            multiply = products.sum_of_products(gradients, [w.t() for w in ws])
            await_sum = transfers.sum(multiply, _rows(for_x))
        if gathers:
            products.await_all(spans)
            for gradient, for_w in zip(gradients, for_ws, strict=True):
                if for_w is not None:
                    torch.mm(whole.t(), gradient, out=for_w)
        if for_x is not None:
            await_sum()
    return results


@hidden_from_checkpointing
def trailing_backward(
    comm: Communicator, fuse: bool, x: Tensor, w: Tensor, gradient: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    with checks.notify_peers_on_error(comm):
        gradient = gradient.to_dense()
        part = _rows(gradient)
        for_x, for_w = results = _room_for_gradients(x, [w], wanted)
        _try_the_memory(comm, gradient)
    with _agreed(comm, checks.TRAILING_BACKWARD, gradient, fuse, results) as transfers:
        whole, spans = transfers.gather(part)
        if for_x is None:
            products.await_all(spans)
        else:
            products.multiply_arrivals(whole, spans, [w.t()], [_rows(for_x)])
        if for_w is not None:
            torch.mm(_rows(x).t(), whole, out=for_w)
    return results


@contextlib.contextmanager
def _agreed(
    comm: Communicator, step: int, part: Tensor, fuse: bool, results: Sequence[Tensor | None]
) -> Iterator[Transfers]:
    """Around a pass's transfers. `part` is like a rank's part of the sequence that they move."""
    with contextlib.ExitStack() as turn:
        turn.enter_context(comm.queue)
        fuse = checks.agree(comm, step, part.shape, part, fuse)
        spec = SequenceSpec(
            comm, math.prod(part.shape[:-1]), part.shape[-1], part.dtype, part.device, fuse
        )
        try:
            transfers = transfers_for(spec)
            if not transfers.holds_the_queue:
                turn.close()
            with transfers.running([result for result in results if result is not None]):
                yield transfers
        except BaseException as error:
            # The peers count on the rest of the transfers, and would pair them with later calls.
            # Other errors of accel's have reached them too.
            if isinstance(error, PlatformError) or not isinstance(error, AccelError):
                comm.abort()
            raise


def _try_the_memory(comm: Communicator, part: Tensor, sequences: int = 1) -> None:
    """For the transfers. A device's allocator then keeps it at hand."""
    if part.is_cpu:
        # Addresses are all that this takes, and a sum over gloo needs two sequences.
        sequences *= 2 * (comm.size * part.numel() * part.itemsize > _LARGEST_ON_THE_HEAP)
    _ = [part.new_empty(comm.size, *part.shape) for _ in range(sequences)]


def _room_for_gradients(
    x: Tensor, ws: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """A transposed weight gets a transposed gradient, which an optimizer is quicker with."""
    for_ws = zip(ws, wanted[1:], strict=True)
    for_x = x.new_empty(x.shape) if wanted[0] else None
    return [for_x, *(torch.empty_like(w) if is_wanted else None for w, is_wanted in for_ws)]


def _rows(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten(0, -2)
