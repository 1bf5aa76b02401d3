"""All-reduces several tensors in few calls. No bit depends on how they are packed."""

from collections.abc import Sequence

import torch

from ..comm.dispatch import Reduction
from ..comm.local_errors import NotifyPeersOnError
from ..errors import CollectiveMismatchError
from ..tensors import codecs, dtypes, flat, nesting
from ..tensors.scalars import Number

#: A larger tensor goes alone: copying it twice would cost more than a call does.
SMALL_BYTES = 512 << 10
#: Bounds the scratch memory.
PACK_BYTES = 16 << 20
_LONGEST_DESCRIPTION = 500


def all_reduce(
    reduction: Reduction,
    outline: str,
    operands: Sequence[torch.Tensor | Number],
    outs: Sequence[torch.Tensor],
) -> list[Number]:
    """Fills `outs`, one for each tensor among `operands`, and returns the numbers' results.

    Every exchange carries a digest of the whole, so ranks that differ anywhere stop at the first.
    """
    description = f"{outline} of {', '.join(map(_describe, operands)) or 'nothing'}"
    parts = (reduction._replace(layout=digest) for digest in nesting.digests(description))
    tensors = [operand for operand in operands if isinstance(operand, torch.Tensor)]
    numbers = [operand for operand in operands if not isinstance(operand, torch.Tensor)]
    try:
        # An empty list is a call too, which the peers must have made.
        results = next(parts).of_numbers(numbers) if numbers or not operands else []
        for pack in _packs(tensors, reduction.codec):
            if len(pack) == 1:
                next(parts).into(tensors[pack[0]], outs[pack[0]])
            else:
                _reduce_pack(next(parts), [tensors[i] for i in pack], [outs[i] for i in pack])
    except CollectiveMismatchError as error:
        if len(description) > _LONGEST_DESCRIPTION:
            description = description[:_LONGEST_DESCRIPTION] + "..."
        message = f"{error}\nthis rank gave {description}"
        raise CollectiveMismatchError(message, error.ranks) from None
    return results


def _describe(operand: torch.Tensor | Number) -> str:
    if isinstance(operand, torch.Tensor):
        return f"{dtypes.PLAIN_NAMES[operand.dtype]}[{operand.numel()}]"
    return "number"


def _packs(tensors: Sequence[torch.Tensor], codec: str | None) -> list[list[int]]:
    """Indices into `tensors`. Within a lossy codec's block, large values would swamp small ones."""
    packs: list[list[int]] = []
    filling: dict[tuple[torch.device, torch.dtype], tuple[list[int], int]] = {}
    for index, tensor in enumerate(tensors):
        if tensor.nbytes > SMALL_BYTES or codec in codecs.BITS:
            packs.append([index])
            continue
        kind = tensor.device, tensor.dtype
        pack, nbytes = filling.get(kind, ([], 0))
        if not pack or nbytes + tensor.nbytes > PACK_BYTES:
            pack, nbytes = [], 0
            packs.append(pack)
        pack.append(index)
        filling[kind] = pack, nbytes + tensor.nbytes
    return packs


def _reduce_pack(
    reduction: Reduction, tensors: Sequence[torch.Tensor], outs: Sequence[torch.Tensor]
) -> None:
    # As bytes, which every device can copy and autocast leaves alone.
    with NotifyPeersOnError(reduction.comm, tensors[0]):
        packed = torch.cat([flat.to_read(tensor, torch.uint8) for tensor in tensors])
        packed = packed.view(tensors[0].dtype)
        is_alike = outs[0].dtype is packed.dtype
        result = packed if is_alike else reduction.new_result(packed, packed.shape)
        targets = [flat.to_write(out, torch.uint8) for out in outs]
    reduction._replace(is_packed=True).into(packed, result)
    with torch.inference_mode():
        sizes = [target.numel() for target in targets]
        torch.split_with_sizes_copy(result.view(torch.uint8), sizes, out=targets)
    for target, out in zip(targets, outs, strict=True):
        flat.write_back(target, out)
