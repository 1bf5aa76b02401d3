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
    TERMS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """Computes a tile of ROWS x COLUMNS of one result, reading DEPTH inner values at a time.

    A result is the canonical sum of TERMS consecutive products: 1, 2, 4 or 8.
    """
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

    left = lefts + row * left_strides[1] + inner[None, :] * left_strides[2]
    right = rights + inner[:, None] * right_strides[1] + column * right_strides[2]

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    # The sums of one, two and four earlier products that wait for their siblings.
    one, two, four = total, total, total
    term, start = 0, tl.full((), 0, tl.int64)
    # One loop serves all the products, so that the next one's loads have begun when one ends.
    # If the loop might not run at all, Triton 3.6 waits after every tensor-core instruction.
    for _ in range(tl.maximum(TERMS * tl.cdiv(depth, DEPTH), 1)):
        which, is_inside = batch * TERMS + term, inner < depth - start
        these = left + (which * left_strides[0] + start * left_strides[2])
        those = right + (which * right_strides[0] + start * right_strides[1])
        total = tl.dot(
            tl.load(these, (row < rows) & is_inside[None, :], 0.0),
            tl.load(those, is_inside[:, None] & (column < columns), 0.0),
            total,
            input_precision="ieee",
        )
        start += DEPTH
        if TERMS > 1:
            has_ended = (start >= depth) & (term < TERMS - 1)
            if has_ended:
                # If only the inner branches read `total`, Triton would wait for it in every turn.
                product = total + 0.0
                if term % 2 == 0:
                    one = product
                elif TERMS > 2:
                    if TERMS == 4 or term % 4 == 1:
                        two = one + product
                    else:
                        four = two + (one + product)
                total = tl.zeros((ROWS, COLUMNS), tl.float32)
            term, start = term + has_ended.to(tl.int32), tl.where(has_ended, 0, start)

    # Adding zero turns -0 into +0, so every product gets it, whichever term it is.
    total += 0.0
    if TERMS > 1:
        total = one + total
    if TERMS > 2:
        total = two + total
    if TERMS > 4:
        total = four + total
    out += batch * out_strides[0] + row * out_strides[1] + column * out_strides[2]
    tl.store(out, total.to(out.dtype.element_ty), (row < rows) & (column < columns))
