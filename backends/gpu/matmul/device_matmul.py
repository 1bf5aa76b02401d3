"""A batched Triton matmul that adds along the inner dimension from first to last.

No sum is ever split among programs. So an element's bits depend only on its row of the left operand
and its column of the right one, and not on the tile sizes or on the other rows and columns.
"""

import triton
import triton.language as tl

# Programs that run together take this many tiles of rows, so that they share operands in the cache.
_GROUP = tl.constexpr(8)


@triton.jit(do_not_specialize=["rows"])
def matmul(
    lefts,
    rights,
    out,
    left_strides,
    right_strides,
    out_strides,
    rows,
    columns,
    depth,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Computes one tile of ROWS x COLUMNS of one product, reading DEPTH inner values at a time."""
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)
    batch, tile = (
        (tl.program_id(0) // (down * across)).to(tl.int64),
        tl.program_id(0) % (down * across),
    )
    first = tile // (_GROUP * across) * _GROUP
    height, place = tl.minimum(down - first, _GROUP), tile % (_GROUP * across)
    row = ((first + place % height) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    column = (place // height * COLUMNS + tl.arange(0, COLUMNS))[None, :].to(tl.int64)
    inner = tl.arange(0, DEPTH).to(tl.int64)

    left = (
        lefts + batch * left_strides[0] + row * left_strides[1] + inner[None, :] * left_strides[2]
    )
    right = rights + batch * right_strides[0] + inner[:, None] * right_strides[1]
    right += column * right_strides[2]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, depth, DEPTH):
        these = tl.load(left, (row < rows) & (inner[None, :] < depth - start), 0.0)
        those = tl.load(right, (inner[:, None] < depth - start) & (column < columns), 0.0)
        total = tl.dot(these, those, total, input_precision="ieee")
        left += tl.full((), DEPTH, tl.int64) * left_strides[2]
        right += tl.full((), DEPTH, tl.int64) * right_strides[1]
    out += batch * out_strides[0] + row * out_strides[1] + column * out_strides[2]
    tl.store(out, total.to(out.dtype.element_ty), (row < rows) & (column < columns))
