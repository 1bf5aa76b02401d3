"""The graph pass that fuses attention with the float8 quantisation that follows it.

It finds each call of accel's or torch's attention whose result is only rearranged and quantised,
and replaces the sequence with one `accel::attention` call that has an `output_scale`. A "move" is
an operation that rearranges values without changing them, such as a reshape or a permute.
"""

import contextlib
import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..attn import calls, traced  # noqa: F401 - importing traced registers the operator
from ..base import torch_internals
from ..tensors import dtypes, heads
from ..tensors.arguments import is_number
from . import nodes, quantization_pattern, rewrites
from .nodes import NoMatch, Writer, aten, require, value
from .quantization_pattern import Quantization

_COPY = aten.clone.default
_RESHAPE = aten.reshape.default
_SQUEEZES = aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default
_MOVES = *nodes.RESHAPE, *_SQUEEZES, aten.permute.default, _COPY
_ACCEL = torch.ops.accel.attention.default
_FLASH = torch_internals.attention_kernel("flash_attention")
_OTHERS = "flash_attention_for_cpu", "efficient_attention", "cudnn_attention"
_KERNELS = _FLASH, *map(torch_internals.attention_kernel, _OTHERS)


class _Attention(NamedTuple):
    """An attention call that was found in the graph."""

    #: q, k, v, is_causal and scale.
    operands: tuple[Any, ...]
    backend: str | None
    #: The call's node, then any getitem nodes that unpack its outputs. The last is the result.
    steps: list[Node]


def rewrite(graph: Graph) -> None:
    """Fuses every attention in `graph` that a quantisation follows, in place."""
    name = rewrites.name_of(graph)
    for number, call in enumerate([n for n in graph.nodes if n.target in (_ACCEL, *_KERNELS)]):
        with contextlib.suppress(NoMatch):
            found = _parse_accel(call) if call.target is _ACCEL else _parse_torch(call)
            then = quantization_pattern.after(found.steps[-1], _MOVES)
            _replace(found, then, site := f"{name}/attention/{number}")
            rewrites.note("attention_quant", _describe(found, then), site)
    graph.lint()


def _parse_accel(call: Node) -> _Attention:
    """Parses a call of `accel::attention`. Raises NoMatch if it already quantises."""
    *operands, output_scale, _, backend, _ = call.args
    require(output_scale is None)
    return _Attention(tuple(operands), backend, [call])  # type: ignore[arg-type]


def _parse_torch(call: Node) -> _Attention:
    """Parses a call of one of torch's attention kernels.

    Raises NoMatch if accel's attention cannot replace the call: for example, if it has a mask or
    dropout, or if any output but the first is used.
    """
    given = torch_internals.named_arguments(call)
    require(given.get("attn_mask", given.get("attn_bias")) is None and not given["dropout_p"])
    require(given["scale"] is None or (is_number(given["scale"]) and 0 < given["scale"] < math.inf))
    q, k, v = (value(given[name]) for name in ("query", "key", "value"))
    # Some of torch's kernels broadcast these dimensions, but accel's attention does not.
    pairs = zip((q.shape[0], *k.shape[:3]), (k.shape[0], *v.shape[:3]), strict=True)
    require(q.ndim == 4 and all(statically_known_true(a == b) for a, b in pairs))
    if given["is_causal"] and call.target is _FLASH:
        # This kernel aligns its mask with the last key, and accel with the first. The two agree
        # only if there are as many queries as keys.
        require(statically_known_true(q.shape[2] == k.shape[2]))
    used = [user for user in call.users if user.users or user.target is not operator.getitem]
    require(len(used) == 1 and used[0].args == (call, 0))
    operands = tuple(given[name] for name in ("query", "key", "value", "is_causal", "scale"))
    unused = [user for user in call.users if user is not used[0]]
    return _Attention(operands, None, [call, *unused, *used])


def _replace(found: _Attention, then: Quantization, site: str) -> None:
    """Replaces the attention and its quantisation with one call.

    The reshapes and transposes that lay between them are applied to the new call's result. They are
    first tried on fake tensors. If the new result cannot be given the old result's strides, raises
    NoMatch and leaves the graph unchanged.
    """
    (q, _, v, *_), old = found.operands, then.steps[-1]
    dtype = value(old).dtype
    moves: list[Any] = [move for move in then.moves if move.target is not _COPY]
    targets = [_RESHAPE if move.target in nodes.RESHAPE else move.target for move in moves]
    with torch_internals.fake_mode_of(value(old)):
        results = [heads.new_result(value(q), value(v), dtype)]
        for target, move in zip(targets, moves, strict=True):
            arguments = [value(move).shape] if target is _RESHAPE else move.args[1:]
            results.append(target(results[-1], *arguments))
        needs_copy = not _has_layout(results[-1], value(old))
        require(not needs_copy or value(old).is_contiguous())
        copied = results[-1].contiguous()

    writer = Writer(old)
    options = writer.as_tensor(then.scale, results[0]), dtype, found.backend, site
    new = writer.add(_ACCEL, *found.operands, *options, result=results[0])
    for target, move, result in zip(targets, moves, results[1:], strict=True):
        new = writer.add(target, new, *move.args[1:], result=result)
    if needs_copy:
        new = writer.add(_COPY, new, result=copied, memory_format=torch.contiguous_format)
    old.replace_all_uses_with(new)
    for node in reversed(found.steps + then.steps):
        node.graph.erase_node(node)


def _has_layout(new: Tensor, old: Tensor) -> bool:
    """Returns whether `new` is known to have the strides of `old`, ignoring size-1 dimensions."""
    return all(
        statically_known_true(size == 1) or statically_known_true(ours == theirs)
        for size, ours, theirs in zip(old.shape, new.stride(), old.stride(), strict=True)
    )


def _describe(found: _Attention, then: Quantization) -> str:
    q, k, out = value(found.operands[0]), value(found.operands[1]), value(then.steps[-1])
    dtype, out_dtype = (dtypes.PLAIN_NAMES[tensor.dtype] for tensor in (q, out))
    return f"{dtype} {list(q.shape)} on {k.shape[2]} keys, to {out_dtype}"
