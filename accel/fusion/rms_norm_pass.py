"""The graph pass that replaces an all-reduce and the RMSNorm after it with one fused call.

torch.compile keeps accel's collectives in order with effect tokens: each call is wrapped in
`with_effects`, which takes the previous call's token and returns a new one. The fused call takes
the replaced all-reduce's place in that chain. torch's own all-reduce has no token, so its
replacement starts a new chain.
"""

import operator
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from ..base import torch_internals
from ..tensors import dtypes
from . import rewrites, rms_norm_pattern, traced  # noqa: F401 - traced registers the operator
from .nodes import Writer, is_call, next_is, sole_user, value
from .rms_norm_pattern import Match

#: The largest tensor to rewrite. Fused kernels rarely accept more, so Inductor compiles the rest.
MAX_BYTES = 512 << 10


class _Sum(NamedTuple):
    """A SUM all-reduce that was found in the graph, either accel's or torch's."""

    call: Node
    source: Node
    group: str
    result: Node
    #: The effect tokens that accel's all-reduce takes and returns. None for torch's all-reduce.
    token: Node | None = None
    next_token: Node | None = None


def rewrite(graph: Graph, quantizes: bool) -> None:
    """Fuses each all-reduce in `graph` with the RMSNorm that follows it, in place.

    If `quantizes` is true, a float8 quantisation after the norm is fused too.
    """
    name = rewrites.name_of(graph)
    for number, call in enumerate([node for node in graph.nodes if _communicates(node)]):
        if (found := _as_sum(call)) is None:
            continue
        for match in rms_norm_pattern.matches(found.result, quantizes):
            place = _insertion_point(found, match)
            if place is not None and _is_worth_it(match):
                rewrites.note("all_reduce_rms_norm", _describe(match), site := f"{name}/{number}")
                _replace(found, match, place, site)
                break
    graph.lint()


def _communicates(node: Node) -> bool:
    return node.target is torch_internals.with_effects() or torch_internals.is_collective(node)


def _as_sum(call: Node) -> _Sum | None:
    """Parses `call` as a SUM all-reduce with default options. Returns None for anything else."""
    all_reduce, wait = torch_internals.functional_all_reduce()
    arguments: Any = call.args
    if is_call(call, [all_reduce]) and next_is(call, [wait]):
        source, op, group = arguments
        is_plain = op == "sum" and isinstance(group, str)
        return _Sum(call, source, group, sole_user(call, [wait])) if is_plain else None
    if arguments[1:2] != (torch.ops.accel.all_reduce.default,):
        return None
    token, _, source, op, group, codec, deterministic = arguments
    items = {user.args[1]: user for user in call.users}
    if (op, codec, deterministic) != ("sum", None, None) or 1 not in items:
        return None
    return _Sum(call, source, group, items[1], token, items.get(0))


def _insertion_point(found: _Sum, match: Match) -> Node | None:
    """Returns the node after which to insert the fused call, or None if there is no valid place.

    The call must follow all of its inputs. It must not move past another collective, which would
    reorder the collectives, or past a node that uses the sum.
    """
    inputs = match.reduced, match.residual, match.weight, match.scale, match.eps
    place = max(node for node in inputs if isinstance(node, Node))
    if any(map(_communicates, _between(found.call, place))):
        return None
    users = [user for user in match.total.users if user not in match.replaced]
    return place if all(user > place for user in users) else None


def _between(first: Node, last: Node) -> Iterator[Node]:
    """Yields the nodes after `first`, up to and including `last`."""
    while first is not last:
        yield (first := first.next)


def _is_worth_it(match: Match) -> bool:
    """Returns whether the matched tensors are contiguous, and small enough to be worth fusing."""
    total, out = value(match.total), value(match.out)
    nbytes = total.numel() * total.itemsize
    if statically_known_true(nbytes < sys.maxsize):
        # The size is static, or has a range that the user declared. A guard must not narrow such a
        # range, so fuse unless the size is certainly too large.
        is_small = not statically_known_true(nbytes > MAX_BYTES)
    else:
        is_small = guard_or_false(nbytes <= MAX_BYTES)  # torch recompiles if this guard fails
    return is_small and total.is_contiguous() and out.is_contiguous()


def _describe(match: Match) -> str:
    total, out = value(match.total), value(match.out)
    dtype, out_dtype = (dtypes.PLAIN_NAMES[tensor.dtype] for tensor in (total, out))
    residual = ", with a residual" if match.residual else ""
    return f"{dtype} {list(total.shape)}{residual}" + f", to {out_dtype}" * (dtype != out_dtype)


def _replace(found: _Sum, match: Match, place: Node, site: str) -> None:
    """Inserts the fused call after `place`, redirects all users to it, and erases the old nodes."""
    graph, like, out_dtype = place.graph, value(match.total), value(match.out).dtype
    with torch_internals.fake_mode_of(like):
        token = like.new_empty(0, device="cpu")
        results = token, torch.empty_like(like, dtype=out_dtype), torch.empty_like(like)
        shaped = torch.empty_like(value(match.out))
    writer = Writer(place)
    add, scale = writer.add, writer.as_tensor(match.scale, like)
    eps = (0.0, match.eps) if isinstance(match.eps, Node) else (match.eps, None)
    fused = add(
        torch_internals.with_effects(),
        found.token or add(torch_internals.make_token(), result=token),
        torch.ops.accel.all_reduce_rms_norm.default,
        *(match.reduced, match.weight, *eps, match.residual, scale),
        *(out_dtype, match.rounds_first, found.group, site),
        result=results,
    )
    next_token, out, total = (add(operator.getitem, fused, i, result=results[i]) for i in range(3))

    if match.shape is not None:
        out = Writer(match.out).add(torch.ops.aten.reshape.default, out, match.shape, result=shaped)
    match.out.replace_all_uses_with(out)
    match.total.replace_all_uses_with(total, lambda user: user is not fused)
    # Any reshapes between the all-reduce and the norm stay, and apply to the fused call's input.
    found.result.replace_all_uses_with(found.source)
    if found.next_token is not None:
        _replace_token(found.next_token, next_token)
    old = *reversed(match.replaced), found.result, found.next_token, found.call
    for node in filter(None, old):
        graph.erase_node(node)


def _replace_token(old: Node, new: Node) -> None:
    """Makes the users of the effect token `old` use `new` instead.

    A user that comes before `new` is first moved to the end of the graph. That is safe, because the
    only such user is the node that consumes the graph's final tokens.
    """
    for user in [user for user in old.users if user < new]:
        new.graph.output_node().prepend(user)
    old.replace_all_uses_with(new)
