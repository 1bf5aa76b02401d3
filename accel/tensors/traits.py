"""Describes a call's arguments without their values, so that a decision about them can be kept."""

from collections.abc import Hashable, Iterable
from typing import Any, TypeVar

import torch

from .arguments import PLAIN_TYPES

Decision = TypeVar("Decision")

#: Triton compiles a kernel apart for addresses that are multiples of this.
ALIGNMENT = 16
_CAPACITY = 1024
#: No view's offset in bytes reaches this. So a tensor at a higher address, as most are, has a
#: storage that is not freed. `csrc/tensor_reader.cpp` has the same bound.
BEYOND_ANY_OFFSET = 1 << 44
_CONSTANTS = {bool, int, float, str, torch.dtype}


class Decisions(dict[Hashable, Decision]):
    """A bounded cache. A program whose shapes keep changing makes it start again now and then."""

    def keep(self, key: Hashable, decision: Decision) -> Decision:
        if len(self) >= _CAPACITY:
            self.clear()
        self[key] = decision
        return decision


def of(arguments: Iterable[Any]) -> tuple[Hashable, ...] | None:
    """Returns all that checking `arguments` and choosing a kernel for them can depend on.

    Returns None if one is unusual: neither a constant, nor a tensor that holds its own values.
    """
    traits: list[Any] = []
    for value in arguments:
        if value is None:
            traits.append(None)
        elif (kind := type(value)) in PLAIN_TYPES:
            try:
                address, shape, strides = value.data_ptr(), value.shape, value.stride()
            except RuntimeError:  # sparse, nested, or wrapped by vmap
                return None
            # If the storage has been freed, the address is just the view's offset from null.
            is_low = address < BEYOND_ANY_OFFSET
            if (is_low and address == value.storage_offset() * value.itemsize) or value.is_neg():
                return None
            is_tracked = value.requires_grad and torch.is_grad_enabled()
            traits += shape, strides, value.dtype, value.device, is_tracked, address % ALIGNMENT
        elif kind in _CONSTANTS:
            traits += kind, value  # without the type, True would equal 1
        else:
            return None
    return tuple(traits)
