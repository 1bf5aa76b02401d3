"""A batched Triton matmul that adds along the inner dimension from first to last.

No product is ever split among programs. So an element's bits depend only on its row of each
operand, and not on the tile sizes, on the other rows, or on how the operands are read.
"""

import triton
import triton.language as tl

from ..common import device_math as math

# Programs that run together take this many tiles of rows, so that they share operands in the cache.
_GROUP = tl.constexpr(8)


@triton.jit(do_not_specialize=["rows"])
def matmul(
    out,
    lefts,
    rights,
    out_strides,
    left_strides,
    right_strides,
    rows,
    columns,
    depth,
    TERMS: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    PDL: tl.constexpr,
):
    """Computes a tile of ROWS x COLUMNS of one result, reading DEPTH inner values at a time.

    A result is the canonical sum of TERMS consecutive products `left @ right.T`: 1, 2, 4 or 8. One
    loop computes RUN of them. LEFT and RIGHT say what each operand is: see `_load`.
    """
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)
    batch, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    first = tile // (_GROUP * across) * _GROUP
    height, place = tl.minimum(down - first, _GROUP), tile % (_GROUP * across)
    row, column = (first + place % height) * ROWS, place // height * COLUMNS
    if LEFT == "descriptor":
        # The copy engine is slow to fill in missing rows, so the last tile overlaps its neighbour.
        row = tl.minimum(row, rows - ROWS)
    if PDL:
        tl.extra.cuda.gdc_wait()

    left, right = (lefts, left_strides, row, rows), (rights, right_strides, column, columns)
    total = _sum(
        left, right, batch * TERMS, depth, TERMS, RUN, ROWS, COLUMNS, DEPTH, LEFT, RIGHT, PDL
    )
    downs = (row + tl.arange(0, ROWS))[:, None].to(tl.int64)
    alongs = (column + tl.arange(0, COLUMNS))[None, :].to(tl.int64)
    out += batch.to(tl.int64) * out_strides[0] + downs * out_strides[1] + alongs * out_strides[2]
    # A NaN gets the bits that it would get from the kernel that adds split terms.
    tl.store(out, math.rounded(total, out.dtype.element_ty), (downs < rows) & (alongs < columns))


@triton.jit
def _sum(
    left,
    right,
    first,
    depth,
    TERMS: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    LEFT: tl.constexpr,
    RIGHT: tl.constexpr,
    IS_PTX: tl.constexpr,
):
    """Returns the canonical sum of the TERMS products from number `first`."""
    if TERMS > RUN:
        HALF: tl.constexpr = TERMS // 2
        earlier = _sum(
            left, right, first, depth, HALF, RUN, ROWS, COLUMNS, DEPTH, LEFT, RIGHT, IS_PTX
        )
        later = _sum(
            left, right, first + HALF, depth, HALF, RUN, ROWS, COLUMNS, DEPTH, LEFT, RIGHT, IS_PTX
        )
        total = _add_now(earlier, later, IS_PTX)
    else:
        zeros = tl.zeros((ROWS, COLUMNS), tl.float32)
        # The sums of one, two and four earlier products that wait for their siblings.
        total, one, two, four = zeros, zeros, zeros, zeros
        term, start = 0, 0
        # One loop serves several products, so that the next one's loads have begun when one ends.
        # If the loop might not run at all, Triton 3.6 waits after every tensor-core instruction.
        for _ in range(tl.maximum(TERMS * tl.cdiv(depth, DEPTH), 1)):
            these = _load(left, first + term, start, depth, ROWS, DEPTH, LEFT)
            those = _load(right, first + term, start, depth, COLUMNS, DEPTH, RIGHT)
            total = tl.dot(these, those.T, total, input_precision="ieee")
            start += DEPTH
            if TERMS > 1:
                has_ended = (start >= depth) & (term < TERMS - 1)
                if has_ended:
                    # If only the inner branches read `total`, Triton would wait for it every turn.
                    product = total + 0.0
                    if TERMS == 2 or term % 2 == 0:
                        one = product
                    elif TERMS == 4 or term % 4 == 1:
                        two = one + product
                    else:
                        four = two + (one + product)
                    total = zeros
                term, start = term + has_ended.to(tl.int32), tl.where(has_ended, 0, start)

        # Adding zero turns -0 into +0, so every product gets it, whichever term it is.
        total = _add_now(total, zeros, IS_PTX)
        if TERMS > 1:
            total = _add_now(one, total, IS_PTX)
        if TERMS > 2:
            total = two + total
        if TERMS > 4:
            total = four + total
    return total


@triton.jit
def _add_now(left, right, IS_PTX: tl.constexpr):
    """Adds two tiles. The compiler would put off a plain sum, and keep both through later loops."""
    if IS_PTX:
        code: tl.constexpr = "add.rn.f32 $0, $1, $2;"
        total = tl.inline_asm_elementwise(code, "=r,r,r", [left, right], tl.float32, False, 1)
    else:
        total = left + right
    return total


@triton.jit
def _load(
    operand, which, start, depth, ROWS: tl.constexpr, DEPTH: tl.constexpr, KIND: tl.constexpr
):
    """Returns ROWS x DEPTH values of matrix `which`, with zeros beyond its edges.

    KIND is "pointer", "descriptor", or "transposed" for a descriptor of the transposed matrices.
    """
    source, strides, row, rows = operand
    if KIND == "descriptor":
        values = source.load([which * strides[0], row, start]).reshape(ROWS, DEPTH)
    elif KIND == "transposed":
        values = source.load([which * strides[0], start, row]).reshape(DEPTH, ROWS).T
    else:
        downs = (row + tl.arange(0, ROWS))[:, None].to(tl.int64)
        inner = tl.arange(0, DEPTH)[None, :]
        tile = source + downs * strides[1] + inner.to(tl.int64) * strides[2]
        offset = which.to(tl.int64) * strides[0] + tl.cast(start, tl.int64) * strides[2]
        values = tl.load(tile + offset, (downs < rows) & (inner < depth - start), 0.0)
    return values
