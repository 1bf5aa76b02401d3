"""The backward passes from plain, differentiable calls, for `create_graph=True`."""

from collections.abc import Sequence

from torch import Tensor

from .. import plans
from ..ops import ReduceOp
from ..routing import Route


def leading(
    route: Route,
    fuse: bool,
    x: Tensor,
    ws: Sequence[Tensor],
    gradients: Sequence[Tensor],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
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
    whole = plans.perform(plans.all_gather, route, gradient, False)
    return [
        whole @ w.t() if wanted[0] else None,
        x.flatten(0, -2).t() @ whole.flatten(0, -2) if wanted[1] else None,
    ]
