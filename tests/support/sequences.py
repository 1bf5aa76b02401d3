"""Runs the sequence-parallel matmuls on a rank, beside one process that has everything."""

import torch
import torch.distributed as dist

import accel
from accel.parallel import sequence_parallel_leading_matmul as leading
from accel.parallel import sequence_parallel_trailing_matmul as trailing
from accel.testing.conformance import reference
from support.tensors import draw, here

#: By transport, the transfers of a pass that is not fused and of one that is.
WAYS = {
    "shm": ("Transfers", "ShmTransfers"),
    "gloo": ("Transfers", "GlooTransfers"),
    "npu-double": ("LibraryTransfers", "OnSideStream"),
    "nccl": ("LibraryTransfers", "PeerTransfers"),
}


def part(whole, dim, group=None):
    return whole.tensor_split(dist.get_world_size(group), dim)[dist.get_rank(group)]


def zeros_and_ones(shape, **options):
    return torch.randint(2, shape, **options).float()


def compare(which, dimensions, dtype, kind, group=None, fuses=(True, False), **tolerances):
    """Weights are stored as `nn.Linear` stores them, and are split unevenly if need be."""
    *batch, outer, inner = dimensions
    if which == "leading":
        shapes = (*batch, outer), (inner, outer), (2 * inner, outer)
        x_dim, w_dim, y_dim = 0, 0, -1
    else:
        shapes, x_dim, w_dim, y_dim = ((*batch, inner), (outer, inner)), -1, 1, 0
    x, *ws = (t.requires_grad_() for t in draw(0, *shapes, kind=kind))
    ys = [x @ w.t() for w in ws]
    seeds = draw(1, *(y.shape for y in ys), kind=kind)
    dims = [y_dim] * len(ys) + [x_dim] + [w_dim] * len(ws)
    right = [*ys, *torch.autograd.grad(ys, [x, *ws], seeds)]

    for fuse in fuses:
        mine = [
            here(part(t, d, group), dtype) for t, d in zip([x, *ws], dims[len(ys) :], strict=True)
        ]
        first, *rest = (t.requires_grad_() for t in mine)
        options = {"fuse": fuse, "process_group": group}
        if which == "leading":
            outs = leading(first, [w.t() for w in rest], **options)
        else:
            outs = [trailing(first, rest[0].t(), **options)]
        given = [here(part(seed, y_dim, group), dtype) for seed in seeds]
        found = [*outs, *torch.autograd.grad(outs, mine, given)]
        for ours, whole, dim in zip(found, right, dims, strict=True):
            torch.testing.assert_close(ours.cpu(), part(whole, dim, group).to(dtype), **tolerances)


def mlp(x, first, second, last, group=None):
    a, b = leading(x, [first, second.t()], process_group=group)
    return trailing(a * b, last, process_group=group)


def plain_mlp(x, first, second, last, group=None):
    whole = accel.all_gather(x, group)
    return accel.reduce_scatter((whole @ first) * (whole @ second.t()) @ last, group=group)


def outcome(function, rank, rows=4, frozen=()):
    """On small whole numbers, with hidden sizes that differ between ranks."""
    shapes = (rows, 2, 3), (3, 2 + rank), (2 + rank, 3), (2 + rank, 3)
    inputs = draw(rank, *shapes, kind=zeros_and_ones)
    inputs = [here(t).requires_grad_(at not in frozen) for at, t in enumerate(inputs)]
    (result := function(*inputs)).sum().backward()
    return [result, *(t.grad for t in inputs)]


def compare_zeros_and_ones(which, group, fuse, is_quick):
    for *batch, outer, inner in ((2, 2, 512, 512, 256), (2, 1023, 511, 257)):
        dimensions = *batch, outer, inner
        compare(which, dimensions, torch.float32, zeros_and_ones, group, [fuse], atol=0, rtol=0)
        for dtype in (torch.bfloat16, torch.float16):
            # A CPU without AVX-512 would take minutes over all these.
            dimensions = *batch, outer, inner if is_quick else inner // 64
            compare(which, dimensions, dtype, zeros_and_ones, group, [fuse])


def compare_both(dimensions, group=None, dtype=torch.float32):
    for which in ("leading", "trailing"):
        compare(which, dimensions, dtype, zeros_and_ones, group, [True], atol=0, rtol=0)


def check_the_order(rank, size, rows, width, dtype):
    xs = [x.to(dtype) for x in draw(0, *[(size * rows, width)] * size)]
    found = trailing(here(xs[rank]), torch.eye(width, dtype=dtype))
    reference.assert_same_bits(found, part(reference.reduce(xs), 0))
