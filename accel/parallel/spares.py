"""Keeps the memory of partial sums on the CPU from one step to the next.

When a whole copy of the gradients is freed at once, malloc returns it to the kernel, and the next
step takes a page fault for every page. So a used tensor is held until a new one replaces it, and
malloc never has much to return. A device's allocator caches memory by itself.
"""

import collections
import weakref

from torch import Tensor, nn

_by_model: weakref.WeakKeyDictionary[nn.Module, dict[int, list[Tensor]]] = (
    weakref.WeakKeyDictionary()
)


class Spares:
    """A model's used tensors, by the place of their parameter. They are freed with the model."""

    def __init__(self, model: nn.Module) -> None:
        self._held = _by_model.setdefault(model, collections.defaultdict(list))

    def free_one(self, place: int) -> None:
        """Makes room for a new tensor, which may later be given to `hold`."""
        del self._held[place][-1:]

    def hold(self, place: int, used: Tensor | None) -> None:
        if used is not None and used.is_cpu:
            self._held[place].append(used)
