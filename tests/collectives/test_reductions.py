"""Tests all-reduce, on the CPU and on accelerators, with inputs that other libraries get wrong."""

import collections
import math

import numpy as np
import pytest
import torch
import torch.distributed as dist

import accel
from accel.testing.conformance import reference
from support.accelerators import ACCELERATORS
from support.collectives import reduce_in_a_strange_float_mode


@pytest.fixture(scope="module", params=["shm", "gloo", *ACCELERATORS])
def transport(request):
    return request.param


def reduce_own(rank, values, op="sum", deterministic=None):
    """All-reduces this rank's entry of `values`, and returns the result."""
    result = accel.all_reduce(values[rank], op, deterministic=deterministic)
    assert not isinstance(result, torch.Tensor) or result.device == values[rank].device
    return result


@pytest.fixture
def exactly(transport):
    """Returns the `deterministic` argument that gives exact bits. The CPU gives them by default."""
    return None if transport in ("shm", "gloo") else True


def tensors(*values, dtype=torch.float32):
    return [torch.tensor(value, dtype=dtype) for value in values]


@pytest.mark.distributed(2)
@pytest.mark.parametrize(("op", "right"), [("sum", 3), ("mean", 1.5), ("max", 2), ("min", 1)])
def test_zero_dim_tensors(rank, op, right):
    reference.assert_same_bits(reduce_own(rank, tensors(1.0, 2.0), op), torch.tensor(float(right)))


@pytest.mark.distributed(3)
@pytest.mark.parametrize("value", [60000, 2**-24])
def test_float16_mean_neither_overflows_nor_underflows(rank, value):
    assert reduce_own(rank, tensors(*[value] * 3, dtype=torch.float16), "mean").item() == value


@pytest.mark.distributed(3)
def test_bfloat16_is_rounded_once(rank, exactly):
    assert reduce_own(rank, tensors(256, 1, 1, dtype=torch.bfloat16), "sum", exactly).item() == 258


@pytest.mark.distributed(3)
def test_the_order_does_not_depend_on_size_or_offset(rank, exactly):
    value = [1e8, 1.0, -1e8][rank]
    sums = [
        accel.all_reduce(torch.full((numel,), value), deterministic=exactly)
        for numel in (1, 1001, 1_000_003)
    ]
    assert torch.cat(sums).view(torch.int32).unique().tolist() == [0]  # (1e8 + 1) - 1e8


@pytest.mark.distributed(2)
@pytest.mark.parametrize(
    ("dtype", "values", "right"),
    [
        (torch.int64, (3, 4), 3.5),
        (torch.int8, (100, 100), 100),
        (torch.int64, (2**63 - 1, 2**63 - 1), 2.0**63),
        (torch.int64, (2**62 + 1, -(2**62)), 0.5),
        (torch.bool, (True, False), 0.5),
    ],
)
def test_integer_mean_is_float64_and_never_wraps(rank, dtype, values, right):
    result = reduce_own(rank, tensors(*values, dtype=dtype), "mean")
    reference.assert_same_bits(result, torch.tensor(right, dtype=torch.float64, device="cpu"))


@pytest.mark.distributed(2)
def test_integer_mean_in_place_is_refused(rank):
    tensor = torch.tensor([3 + rank])
    with pytest.raises(TypeError, match="float64"):
        accel.all_reduce_(tensor, "mean")
    assert tensor.item() == [3, 4][rank]


@pytest.mark.distributed(3)
@pytest.mark.parametrize("op", ["max", "min"])
@pytest.mark.parametrize("where", range(3))
def test_a_nan_on_any_rank_reaches_all(rank, op, where):
    result = reduce_own(rank, tensors(*([math.nan if r == where else r, r] for r in range(3))), op)
    assert math.isnan(result[0])
    assert result[1] == (2 if op == "max" else 0)


@pytest.mark.distributed(2)
@pytest.mark.parametrize(("op", "signs"), [("max", [0, 0, 1]), ("min", [1, 1, 1])])
def test_negative_zero_is_below_zero(rank, op, signs):
    result = reduce_own(rank, tensors([0.0, -0.0, -0.0], [-0.0, 0.0, -0.0]), op)
    assert result.cpu().signbit().tolist() == signs


@pytest.mark.distributed(2)
def test_in_place_on_a_view_leaves_the_rest_alone(rank):
    matrix = torch.arange(12.0).view(3, 4) * (rank + 1)
    right = matrix.clone()
    right[:, 1] = torch.tensor([3.0, 15, 27])
    accel.all_reduce_(matrix[:, 1])
    assert torch.equal(matrix, right)

    vector = torch.arange(6.0) * (rank + 1)
    accel.all_reduce_(vector[::2])
    assert vector.tolist() == [0, rank + 1, 6, 3 * (rank + 1), 12, 5 * (rank + 1)]

    interleaved = torch.arange(8.0).as_strided((3, 2), (2, 3))
    assert accel.all_reduce_(interleaved).tolist() == [[0, 6], [4, 10], [8, 14]]


@pytest.mark.distributed(2)
def test_overlapping_views_work_only_out_of_place(rank):
    base = torch.arange(1.0, 5) * (rank + 1)
    for view in (base[:1].expand(4), base.unfold(0, 2, 1)):
        with pytest.raises(ValueError, match="share memory"):
            accel.all_reduce_(view)
    assert torch.equal(base, torch.arange(1.0, 5) * (rank + 1))
    assert accel.all_reduce(base[:1].expand(4)).tolist() == [3.0] * 4


@pytest.mark.distributed(2)
def test_ranks_with_different_strides_reduce_by_logical_index(rank):
    values = torch.randn(2, 1200, generator=torch.Generator().manual_seed(0), device="cpu")
    first, second = values.to(torch.get_default_device())
    dense, transposed = first.view(30, 40), second.view(40, 30).t()
    assert torch.equal(reduce_own(rank, [dense, transposed]), dense + transposed)


@pytest.mark.distributed(2)
def test_an_empty_tensor(rank):
    assert reduce_own(rank, [torch.ones(1, 0, 2)] * 2).shape == (1, 0, 2)


@pytest.mark.distributed(2)
@pytest.mark.parametrize(
    ("values", "op", "right"),
    [
        ((0.5, 0), "sum", 0.5),
        ((0.5, 1), "max", 1.0),
        ((np.float64(0.5), 0), "sum", 0.5),
        ((2**53 + 1, 2), "sum", 2**53 + 3),
        ((2**64 - 1, 2**64 - 1), "sum", 2**65 - 2),
        ((-(2**70), 5), "min", -(2**70)),
        ((3, 4), "mean", 3.5),
        ((True, False), "sum", True),
        ((True, False), "min", False),
        ((True, 2), "sum", 3),
        ((1 + 2j, 1), "mean", 1 + 1j),
        ((1.0, math.nan), "max", math.nan),
        ((0.0, -0.0), "min", -0.0),
        (([1], [2]), "sum", [3]),
        (([], []), "sum", []),
        (((1, [2.5]), (3, [1])), "max", (3, [2.5])),
    ],
)
def test_python_numbers(rank, values, op, right):
    right = np.float64(right) if isinstance(values[rank], np.float64) else right
    assert repr(reduce_own(rank, values, op)) == repr(right)


@pytest.mark.distributed(3)
def test_python_floats_follow_the_canonical_order(rank):
    assert reduce_own(rank, [1e17, 1.0, -1e17]) == 0.0


Point = collections.namedtuple("Point", "x y")


@pytest.mark.distributed(2)
def test_lists_and_tuples_keep_their_types(rank):
    values = [[Point(torch.tensor([k]), k), np.array([k, 1.0])] for k in (1, 2)]
    point, array = reduce_own(rank, values)
    assert isinstance(point, Point)
    assert (point.x.tolist(), point.y, array.tolist()) == ([3], 3, [3, 2])


ARRAYS = {
    "plain": lambda a: a,
    "fortran": np.asfortranarray,
    "reversed": lambda a: a[::-1, ::-1],
    "one reversed row": lambda a: a[:1][::-1],
    "one element": lambda a: a[:1, :1][::-1, ::-1],
    "big-endian": lambda a: a.astype(">f4"),
    "zero-dim": lambda a: np.array(a[0, 0]),
    "empty": lambda a: a[:0],
    "uint16": lambda a: (a * a * 100).astype(np.uint16),
    "longlong": lambda a: (a * 100).astype(np.longlong),
    "bool": lambda a: a > 0,
    "complex": lambda a: a * (1 + 2j),
}


@pytest.mark.distributed(2)
@pytest.mark.parametrize("kind", ARRAYS)
def test_numpy_arrays(rank, kind):
    first, second = (ARRAYS[kind](np.random.default_rng(r).normal(size=(4, 5))) for r in (0, 1))
    right = first + second
    mine = (first, second)[rank]
    before = mine.copy()
    result = accel.all_reduce(mine)
    assert (type(result), result.dtype, result.shape) == (np.ndarray, mine.dtype, mine.shape)
    assert np.array_equal(result, right)
    assert np.array_equal(mine, before)
    assert accel.all_reduce_(mine) is mine
    assert np.array_equal(mine, right)


@pytest.mark.distributed(2)
def test_numpy_scalars_and_read_only_arrays(rank):
    assert repr(accel.all_reduce(np.float32(rank + 1))) == repr(np.float32(3))
    assert repr(accel.all_reduce(np.int8(rank + 1), "mean")) == repr(np.float64(1.5))
    assert accel.all_reduce(np.broadcast_to(rank + 1.0, 2)).tolist() == [3, 3]


@pytest.mark.distributed(2)
def test_ops_may_be_spelled_differently_on_each_rank(rank):
    spellings = {
        3.0: [accel.ReduceOp.SUM, "sum", "SUM", "Sum", dist.ReduceOp.SUM],
        1.5: [accel.ReduceOp.MEAN, "mean", "avg", "AVG", dist.ReduceOp.AVG],
        2.0: [accel.ReduceOp.MAX, "max", dist.ReduceOp.MAX, dist.ReduceOp(dist.ReduceOp.MAX)],
        1.0: [accel.ReduceOp.MIN, "mIn", "MIN", dist.ReduceOp.MIN],
    }
    for right, ops in spellings.items():
        for op in ops[::-1] if rank else ops:
            assert accel.all_reduce_(torch.tensor(rank + 1.0), op, deterministic=True) == right


def differentiate(rank):
    x = torch.full((3,), rank + 1.0, requires_grad=True)
    for op, right in (("sum", 30.0), ("mean", 15.0)):
        (gradient,) = torch.autograd.grad(accel.all_reduce(x, op).sum() * 10 * (rank + 1), x)
        assert gradient.tolist() == [right] * 3
    with pytest.raises(accel.AccelError, match="MAX has no gradient"):
        accel.all_reduce(x, "max").sum().backward()


@pytest.mark.distributed(2)
def test_gradients_are_the_adjoints(rank):
    differentiate(rank)


@pytest.mark.distributed(2)
def test_a_sparse_gradient(rank, transport):
    if transport.endswith("double"):
        pytest.skip("the stand-in has no sparse tensors")
    table = torch.ones(3, 2, requires_grad=True)
    row = torch.nn.functional.embedding(torch.tensor([rank]), accel.all_reduce(table), sparse=True)
    assert torch.autograd.grad(row.sum(), table)[0].tolist() == [[1, 1], [1, 1], [0, 0]]


@pytest.mark.distributed(2)
def test_in_place_calls_bump_the_version_counter(rank):
    for part in (slice(None), slice(None, None, 2)):
        weight = torch.nn.Parameter(torch.full((4,), rank + 1.0))
        loss = weight.square().sum()
        accel.all_reduce_(weight[part])
        assert weight[0] == 3
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@pytest.mark.distributed(2)
def test_torch_modes_do_not_matter(rank):
    for numel in (4, 100_000):
        with torch.inference_mode():
            inside = accel.all_reduce_(torch.full((numel,), rank + 1.0))
        assert accel.all_reduce_(inside[::2]).unique().tolist() == [6]
        with torch.device("meta"), torch.autocast("cpu"):
            assert accel.all_reduce(inside)[:2].tolist() == [12, 6]
            assert accel.all_reduce(rank + 1) == 3


@pytest.mark.slow
@pytest.mark.distributed(3, fresh=True)
def test_the_callers_float_mode_does_not_matter(rank, transport, exactly):
    if transport == "gpu-double":
        pytest.skip("this device is the CPU, and shares its mode")
    reduce_in_a_strange_float_mode(rank, exactly)


@pytest.mark.slow
@pytest.mark.distributed(2, fresh=True)
def test_calls_that_torch_compile_cannot_trace_run_eagerly(rank):
    @torch.compile(backend="aot_eager")
    def step(x):
        doubled = x * 2
        accel.all_reduce_(doubled[::2])
        return accel.all_reduce(doubled) + accel.all_reduce(1)

    assert step(torch.full((2,), rank + 1.0)).tolist() == [14, 8]
