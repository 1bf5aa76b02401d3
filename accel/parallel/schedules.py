"""The order of matmuls and transfers in each of the four passes. Autograd sees none of it.

Every matmul writes to `out=`, which also keeps autocast away. A weight's gradient is one matmul
over the whole sequence, so it is accumulated in float32 and rounded once.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import arguments
from ..routing import Route
from . import terms
from .transfers import Transfers, pays_to_overlap


def leading(route: Route, fuse: bool, x: Tensor, ws: Sequence[Tensor]) -> list[Tensor]:
    transfers = _agree(route, terms.LEADING, x.shape, x, fuse)
    outs = [x.new_empty(route.size * x.shape[0], *x.shape[1:-1], w.shape[1]) for w in ws]
    _gather_and_multiply(route, transfers, _rows(x), ws, outs)
    return outs


def trailing(route: Route, fuse: bool, x: Tensor, w: Tensor) -> Tensor:
    with terms.refusing(route):
        shape = (*arguments.scattered_shape(x.shape, route.size)[:-1], w.shape[1])
    transfers = _agree(route, terms.TRAILING, shape, x, fuse)
    out, parts, pending = x.new_empty(shape), _parts(route, x), []
    # A sum needs every rank's addend, its own too, so each piece travels while the next is made.
    for rows in transfers.pieces:
        addends = x.new_empty(route.size, rows.stop - rows.start, w.shape[1])
        torch.mm(_rows(parts[:, rows]), w, out=_rows(addends))
        pending.append(transfers.sum_into(addends, _rows(out)[rows]))
    for transfer in pending:
        transfer.wait()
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
    for_x, for_ws = wanted[0], any(wanted[1:])
    transfers = _agree(route, terms.LEADING_BACKWARD + for_x + 2 * for_ws, x.shape, x, fuse)
    gradients = [_rows(gradient.to_dense()) for gradient in gradients]
    results: list[Tensor | None] = [None] * len(wanted)
    if for_ws:
        whole, arrival = transfers.gather(_rows(x))
    if for_x:
        addends = x.new_empty(gradients[0].shape[0], x.shape[-1])
        torch.mm(gradients[0], ws[0].t(), out=addends)
        for gradient, w in zip(gradients[1:], ws[1:], strict=True):
            addends.addmm_(gradient, w.t())
        results[0] = mine = x.new_empty(x.shape)
        summing = transfers.sum_into(addends, mine)
    if for_ws:
        arrival.wait()
        for index, (gradient, w) in enumerate(zip(gradients, ws, strict=True), 1):
            if wanted[index]:
                results[index] = torch.mm(_rows(whole).t(), gradient, out=torch.empty_like(w))
    if for_x:
        summing.wait()
    return results


def trailing_backward(
    route: Route, fuse: bool, x: Tensor, w: Tensor, gradient: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    transfers = _agree(route, terms.TRAILING_BACKWARD, gradient.shape, x, fuse)
    outs = [x.new_empty(x.shape)] if wanted[0] else []
    part = _rows(gradient.to_dense())
    whole = _gather_and_multiply(route, transfers, part, [w.t()] * len(outs), outs)
    for_w = torch.mm(_rows(x).t(), _rows(whole), out=torch.empty_like(w)) if wanted[1] else None
    return [outs[0] if outs else None, for_w]


def _gather_and_multiply(
    route: Route, transfers: Transfers, part: Tensor, ws: Sequence[Tensor], outs: Sequence[Tensor]
) -> Tensor:
    """Returns the whole sequence. This rank's own part is multiplied while the others arrive."""
    if not transfers.overlaps:
        whole, _ = transfers.gather(part)
        for w, out in zip(ws, outs, strict=True):
            torch.mm(_rows(whole), w, out=_rows(out))
        return whole
    whole, arrivals = transfers.gather_in_turn(part)
    for rank in arrivals:
        for w, out in zip(ws, outs, strict=True):
            torch.mm(whole[rank], w, out=_parts(route, out)[rank])
    return whole


def _agree(route: Route, step: int, part: Sequence[int], x: Tensor, fuse: bool) -> Transfers:
    fuse = fuse and pays_to_overlap(route, x.device, math.prod(part) * x.itemsize)
    return Transfers(route, terms.agree(route, step, part, x.dtype, fuse), math.prod(part[:-1]))


def _rows(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten(0, -2)


def _parts(route: Route, whole: Tensor) -> Tensor:
    rows = _rows(whole)
    return torch.unflatten(rows, 0, (route.size, rows.shape[0] // route.size))
