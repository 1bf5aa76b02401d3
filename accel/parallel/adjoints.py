"""The backward passes from plain, differentiable calls, for `create_graph=True`."""

from collections.abc import Sequence

from torch import Tensor

from ..collectives import plans
from ..comm.routing import Route
from ..ops import ReduceOp
from . import terms


def leading(
    route: Route,
    fuse: bool,
    x: Tensor,
    ws: Sequence[Tensor],
    gradients: Sequence[Tensor],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    step = terms.leading_backward(wanted)
    terms.agree(route, step + terms.WITH_GRAPH, x.shape, x, False)
    gradients = [gradient.to_dense() for gradient in gradients]
    pairs = list(zip(gradients, ws, strict=True))
    results: list[Tensor | None] = [None] * len(wanted)
    if wanted[0]:
        part = sum(gradient @ w.t() for gradient, w in pairs)
        results[0] = plans.perform(plans.reduce_scatter, route, part, False, ReduceOp.SUM, True)
    if any(wanted[1:]):
        whole = plans.perform(plans.all_gather, route, x, False).flatten(0, -2)
        results[1:] = [whole.t() @ gradient.flatten(0, -2) for gradient in gradients]
    return results


def trailing(
    route: Route, fuse: bool, x: Tensor, w: Tensor, gradient: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    terms.agree(route, terms.TRAILING_BACKWARD + terms.WITH_GRAPH, gradient.shape, x, False)
    whole = plans.perform(plans.all_gather, route, gradient.to_dense(), False)
    return [
        whole @ w.t() if wanted[0] else None,
        x.flatten(0, -2).t() @ whole.flatten(0, -2) if wanted[1] else None,
    ]
