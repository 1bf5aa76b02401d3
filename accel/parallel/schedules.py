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

from .. import arguments
from ..errors import AccelError
from ..routing import Route
from . import terms
from .transfers import Transfers, pays_to_overlap


def leading(route: Route, fuse: bool, x: Tensor, ws: Sequence[Tensor]) -> list[Tensor]:
    with terms.refusing(route):
        part, whole = _rows(x), _room_for_all(route, x)
        outs = [x.new_empty(route.size * x.shape[0], *x.shape[1:-1], w.shape[1]) for w in ws]
    with _agreed(route, terms.LEADING, x, fuse) as transfers:
        _gather_and_multiply(route, transfers, part, whole, ws, outs)
    return outs


def trailing(route: Route, fuse: bool, x: Tensor, w: Tensor) -> Tensor:
    with terms.refusing(route):
        out = x.new_empty(*arguments.scattered_shape(x.shape, route.size)[:-1], w.shape[1])
        parts, room = _parts(route, x), _rows(_room_for_all(route, out))
    with _agreed(route, terms.TRAILING, out, fuse) as transfers:
        waits = []
        # A sum needs every rank's addend, its own too, so a piece travels while the next is made.
        for rows in transfers.pieces:
            addends = room[route.size * rows.start : route.size * rows.stop]
            torch.mm(_rows(parts[:, rows]), w, out=addends)
            waits.append(transfers.sum_into(addends, _rows(out)[rows]))
        for wait in waits:
            wait()
    return out


def leading_backward(
    route: Route,
    fuse: bool,
    x: Tensor,
    ws: Sequence[Tensor],
    gradients: Sequence[Tensor],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """Each transfer hides behind the matmuls for the other gradient, so neither needs pieces."""
    with terms.refusing(route):
        part, gradients = _rows(x), [_rows(gradient.to_dense()) for gradient in gradients]
        for_x, *for_ws = results = _room_for_gradients(x, ws, wanted)
        addends = _rows(_room_for_all(route, x)) if wanted[0] else None
        whole = _room_for_all(route, x) if any(wanted[1:]) else None
    step = terms.leading_backward(wanted)
    with _agreed(route, step, x, fuse) as transfers:
        if whole is not None:
            await_whole = transfers.gather(part, whole)
        if addends is not None and for_x is not None:
            torch.mm(gradients[0], ws[0].t(), out=addends)
            for gradient, w in zip(gradients[1:], ws[1:], strict=True):
                torch.addmm(addends, gradient, w.t(), out=addends)
            await_sum = transfers.sum_into(addends, for_x)
        if whole is not None:
            await_whole()
            for gradient, for_w in zip(gradients, for_ws, strict=True):
                if for_w is not None:
                    torch.mm(_rows(whole).t(), gradient, out=for_w)
        if addends is not None:
            await_sum()
    return results


def trailing_backward(
    route: Route, fuse: bool, x: Tensor, w: Tensor, gradient: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    with terms.refusing(route):
        gradient = gradient.to_dense()
        part, whole = _rows(gradient), _room_for_all(route, gradient)
        for_x, for_w = _room_for_gradients(x, [w], wanted)
    with _agreed(route, terms.TRAILING_BACKWARD, gradient, fuse) as transfers:
        outs = [] if for_x is None else [for_x]
        _gather_and_multiply(route, transfers, part, whole, [w.t()] * len(outs), outs)
    if for_w is not None:
        torch.mm(_rows(x).t(), _rows(whole), out=for_w)
    return [for_x, for_w]


def _gather_and_multiply(
    route: Route,
    transfers: Transfers,
    part: Tensor,
    whole: Tensor,
    ws: Sequence[Tensor],
    outs: Sequence[Tensor],
) -> None:
    if transfers.overlaps:
        for rank in transfers.gather_in_turn(part, whole):
            for w, out in zip(ws, outs, strict=True):
                torch.mm(whole[rank], w, out=_parts(route, out)[rank])
    else:
        transfers.gather(part, whole)
        for w, out in zip(ws, outs, strict=True):
            torch.mm(_rows(whole), w, out=_rows(out))


@contextlib.contextmanager
def _agreed(route: Route, step: int, part: Tensor, fuse: bool) -> Iterator[Transfers]:
    """Around a pass's transfers. `part` is like a rank's part of the sequence that they move."""
    fuse = fuse and pays_to_overlap(route, part.device, part.numel() * part.itemsize)
    fuse = terms.agree(route, step, part.shape, part, fuse)
    try:
        yield Transfers(route, fuse, math.prod(part.shape[:-1]))
    except AccelError:
        raise
    except BaseException:
        # The peers count on the rest of the transfers, and would pair them with later calls.
        route.abort()
        raise


def _room_for_all(route: Route, part: Tensor) -> Tensor:
    return part.new_empty(route.size, math.prod(part.shape[:-1]), part.shape[-1])


def _room_for_gradients(
    x: Tensor, ws: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """A transposed weight gets a transposed gradient, which an optimizer is quicker with."""
    for_ws = zip(ws, wanted[1:], strict=True)
    for_x = x.new_empty(x.shape) if wanted[0] else None
    return [for_x, *(torch.empty_like(w) if is_wanted else None for w, is_wanted in for_ws)]


def _rows(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten(0, -2)


def _parts(route: Route, whole: Tensor) -> Tensor:
    rows = _rows(whole)
    return torch.unflatten(rows, 0, (route.size, rows.shape[0] // route.size))
