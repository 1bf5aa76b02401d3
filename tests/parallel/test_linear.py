"""Tests that the tensor-parallel linear layers give the same bits on any number of ranks."""

import gc
import importlib
import itertools
import math
import sys
from concurrent import futures

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import linear

import accel
from accel.base.torch_internals import shares_storage
from accel.parallel import column_parallel_linear, row_parallel_linear
from accel.testing.conformance import reference
from support.accelerators import NCCL, needs_gpu, needs_triton
from support.commands import ROOT
from support.ranks import assert_ranks_agree, gathered, on
from support.tensors import attention_operands, draw, here

pytestmark = pytest.mark.slow

BLOCKS = 24


def both_layers(group, dtype, tokens):
    """Returns the outputs and all gradients of two layers, gathered from the group's ranks."""
    rank, size = group.rank(), group.size()
    shapes = (*tokens, 37), (72, 37), (72,), (19, 72), (19,), (*tokens, 19)
    x, up, up_bias, down, down_bias, seed = (t.to(dtype) for t in draw(0, *shapes))
    mine = x, up.chunk(size)[rank], up_bias.chunk(size)[rank], down.chunk(size, 1)[rank], down_bias
    mine = [here(tensor).requires_grad_() for tensor in mine]
    hidden = column_parallel_linear(*mine[:3], blocks=BLOCKS, group=group)
    out = row_parallel_linear(hidden, *mine[3:], blocks=BLOCKS, group=group)
    found = [out, *torch.autograd.grad(out, mine, here(seed))]
    found[2:5] = [accel.all_gather(t.contiguous(), group) for t in (*found[2:4], found[4].T)]
    found[4] = found[4].T

    wide = [t.double().requires_grad_() for t in (x, up, up_bias, down, down_bias)]
    right = linear(linear(*wide[:3]), *wide[3:])
    for ours, theirs in zip(
        found, [right, *torch.autograd.grad(right, wide, seed.double())], strict=True
    ):
        assert (ours.dtype, ours.shape) == (dtype, theirs.shape)
        assert (ours.cpu() - theirs).norm() <= 4 * torch.finfo(dtype).eps * theirs.norm()
    return [reference.raw(tensor.detach()) for tensor in found]


def groups_of(*sizes):
    return [dist.new_subgroups(size)[0] for size in sizes]


@pytest.mark.distributed(4)
@on("shm", NCCL)
def test_forward_and_backward_do_not_depend_on_the_groups_size(rank):
    groups = groups_of(1, 2, 4)
    three = dist.new_group([0, 1, 2])
    kinds = torch.float32, torch.bfloat16, torch.float16, torch.float64
    for dtype, tokens in zip(kinds * 2, itertools.cycle([(2, 35), (), (0,)])):
        first, *others = (both_layers(g, dtype, tokens) for g in groups + [three] * (rank < 3))
        assert others == [first] * len(others)
        assert_ranks_agree(first)


@needs_gpu
@pytest.mark.distributed(2)
@on("nccl")
def test_nor_do_large_layers_whose_ranks_use_other_tiles(rank):
    (alone,) = groups_of(1)
    for rows in (3, 256, 300, 1100):
        x, weight = (here(t, torch.bfloat16) for t in draw(rows, (rows, 4096), (4096, 4096)))
        halves = row_parallel_linear(x.chunk(2, 1)[rank], weight.chunk(2, 1)[rank], blocks=8)
        assert torch.equal(halves, row_parallel_linear(x, weight, blocks=8, group=alone))
        whole = column_parallel_linear(x, weight, blocks=8, group=alone)
        half = column_parallel_linear(x, weight.chunk(2)[rank], blocks=8)
        assert torch.equal(half, whole.chunk(2, 1)[rank])


@needs_triton
@pytest.mark.distributed(1, init=False)
@on(None, NCCL)
def test_on_a_gpu_a_row_does_not_depend_on_the_batch(started, transport):
    both_layers(dist.group.WORLD, torch.bfloat16, (3,))
    # The interpreter multiplies in NumPy, so only a GPU has the order that gives equal bits.
    for dtype in (torch.bfloat16, torch.float32) if transport else ():
        x, weight = (here(t, dtype) for t in draw(1, (2100, 1376), (2752, 1376)))
        for layer in (column_parallel_linear, row_parallel_linear):
            for blocks in (4, 8):
                whole = layer(x, weight, blocks=blocks)
                for rows in (1, 17, 40, 64, 130, 600):
                    assert torch.equal(layer(x[-rows:], weight, blocks=blocks), whole[-rows:])


@needs_triton
@pytest.mark.distributed(1, init=False)
@on(None, NCCL)
def test_nor_do_the_bits_of_a_nan(started, transport):
    shapes = (2048 if transport else 200, 4096), (4096 if transport else 64, 4096)
    x, weight = (here(t, torch.float16) for t in draw(0, *shapes))
    x[0, 0], x[0, -1], weight[:, 0], weight[:, -1] = math.inf, -math.inf, 1, 1
    one, among_many = (row_parallel_linear(rows, weight, blocks=8)[0] for rows in (x[:1], x))
    assert one.isnan().all()
    assert reference.raw(one) == reference.raw(among_many)


@needs_gpu
@pytest.mark.distributed(1)
@on("nccl")
def test_a_layer_may_be_a_threads_first_work_on_the_gpu(rank):
    x, weight = (here(t, torch.bfloat16) for t in draw(0, (512, 512), (512, 512)))
    right, _ = (row_parallel_linear(x, weight, blocks=1) for _ in range(2))
    del _  # the thread then allocates without the driver
    with futures.ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(row_parallel_linear, x, weight, blocks=1).result(), right)


def layouts_of(matrix):
    """Yields `matrix` stored by rows, by columns, and at an address that no descriptor takes."""
    yield matrix
    yield matrix.T.contiguous().T
    yield torch.cat([matrix.new_empty(1), matrix.flatten()])[1:].view(matrix.shape)


@needs_triton
@pytest.mark.distributed(1, init=False)
@on(None, NCCL)
def test_nor_does_it_depend_on_how_the_operands_are_stored(started, transport):
    shapes = [(16, 120), (136, 120)] + [(2104, 2056)] * bool(transport)
    for (rows, columns), dtype in zip(shapes, itertools.cycle([torch.bfloat16, torch.float16])):
        x, weight = (here(t, dtype) for t in draw(rows, (rows, 8 * 72), (columns, 8 * 72)))
        if transport is None:  # NumPy's order does not matter for whole numbers
            x, weight = x.round(), weight.round()
        pairs = zip(layouts_of(x), layouts_of(weight), strict=True)
        first, *others = (row_parallel_linear(*pair, blocks=8) for pair in pairs)
        assert [torch.equal(first, other) for other in others] == [True, True]
        right = x.double() @ weight.double().T
        assert (first - right).norm() < torch.finfo(dtype).eps * right.norm()


@pytest.mark.distributed(1, init=False)
@on("shm", pytest.param(None, marks=needs_triton), NCCL)
def test_the_blocks_products_are_added_in_the_canonical_order(started, transport):
    for blocks, depth in ((2, 40), (4, 1), (8, 40), (6, 16), (16, 3)):
        x, weight = (here(t) for t in draw(blocks, (70, blocks * depth), (9, blocks * depth)))
        pairs = zip(x.split(depth, 1), weight.split(depth, 1), strict=True)
        products = [row_parallel_linear(*pair, blocks=1).cpu() for pair in pairs]
        found = row_parallel_linear(x, weight, blocks=blocks).cpu()
        reference.assert_same_bits(found, reference.reduce(products, "sum"))
        assert blocks == 2 or not torch.equal(found, sum(products))


@pytest.mark.distributed(2)
@on("shm")
def test_autocast_and_bad_calls(rank):
    x, weight = torch.ones(3, 4), torch.ones(6, 4, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        out = row_parallel_linear(x, weight, blocks=4)
    assert (out.dtype, out.unique().tolist()) == (torch.bfloat16, [8])
    assert torch.autograd.grad(out.sum(), weight)[0].unique().tolist() == [3]
    for given, blocks, words in (
        ((x, weight), 3, "2 ranks must divide blocks=3"),
        ((x, weight), 10, "blocks=10 must divide the whole layer's"),
        ((x, weight.T), 2, "does not fit x"),
        ((x, weight, x[0]), 2, "a bias of"),
        ((x, weight.double()), 2, "is torch.float64"),
    ):
        for layer in (column_parallel_linear, row_parallel_linear):
            with pytest.raises((TypeError, ValueError), match=words):
                layer(*given, blocks=blocks)
    with pytest.raises(TypeError if rank else accel.CollectiveMismatchError):
        row_parallel_linear(None if rank else x, weight, blocks=2)


def test_a_layer_keeps_no_operand_alive_until_a_garbage_collection():
    gc.disable()
    try:
        for layer in (column_parallel_linear, row_parallel_linear):
            layer(x := torch.ones(3, 4), torch.ones(4, 4), blocks=4)
            assert not shares_storage(x)
    finally:
        gc.enable()


def test_invariant_attention_is_attention():
    q, k, v = attention_operands((2, 6, 3, 4, 9, 8), torch.float32)
    for options in (
        {"is_causal": True},
        {"attn_mask": draw(0, (6, 4, 9))[0]},
        {"output_scale": 0.1},
    ):
        found = accel.attention(q, k, v, backend="invariant", **options)
        torch.testing.assert_close(found.float(), accel.attention(q, k, v, **options).float())


@pytest.mark.imports("transformers")
@pytest.mark.distributed(4, fresh=True)
@on("shm", NCCL)
def test_a_llamas_logits_do_not_depend_on_the_tensor_parallel_size(rank):
    from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

    sys.path.insert(0, str(ROOT / "examples"))
    example = importlib.import_module("tensor_parallel_llama")
    torch.set_grad_enabled(False)
    sizes = {"vocab_size": 101, "hidden_size": 136, "intermediate_size": 1376, "head_dim": 32}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 4, "num_hidden_layers": 2}

    def logits(group, dtype, is_invariant):
        torch.manual_seed(0)
        model, cache = LlamaForCausalLM(LlamaConfig(**sizes)).to(dtype).eval(), DynamicCache()
        prompt = torch.randint(101, (2, 13))
        example.shard(model, group.rank(), group.size(), lambda x: accel.all_reduce(x, group=group))
        if is_invariant:
            example.make_invariant(model, group)
        for layer, pair in enumerate(draw(1, *[(2, 2, 4, 4095, 32)] * 2)):
            cache.update(*here(pair, dtype).chunk(group.size(), 2)[group.rank()], layer)
        found = model(prompt).logits, model(prompt[:, :1], past_key_values=cache).logits
        return torch.cat(found, 1).float().cpu()

    groups = groups_of(1, 2, 4)
    for dtype in (torch.float32, torch.bfloat16):
        plain, split = (logits(group, dtype, False) for group in groups[::2])
        found = [logits(group, dtype, True) for group in groups]
        assert (
            len({raw for theirs in gathered([*map(reference.raw, found)]) for raw in theirs}) == 1
        )
        assert not torch.equal(plain, split)
        assert (found[0] - plain).norm() < 8 * torch.finfo(dtype).eps * plain.norm()
