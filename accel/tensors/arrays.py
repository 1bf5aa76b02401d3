"""NumPy arrays as tensors, and back."""

from typing import Any, TypeAlias

import numpy as np
import torch

from .arguments import check_no_overlap

Array: TypeAlias = np.ndarray[Any, Any]


def to_tensor(array: Array | np.generic) -> torch.Tensor:
    """The array's values: its own memory where torch can use that, and otherwise a copy."""
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("cannot take a masked array: choose what masked values are, with filled()")
    dtype = array.dtype
    if dtype.kind not in "biufc" or dtype.type in (np.longdouble, np.clongdouble):
        raise TypeError(f"cannot take NumPy dtype {dtype}")
    native = np.dtype(f"{dtype.kind}{dtype.itemsize}")
    usable = np.require(array, native, ["C", "A", "W", "E"])
    # Flat and back again: NumPy calls an axis of length 1 contiguous whatever its stride.
    flat = usable.reshape(-1).view(native)
    return torch.from_numpy(flat if flat.size > 1 else flat.copy()).view(usable.shape)


def from_tensor(tensor: torch.Tensor, like: Array | np.generic) -> Array | np.generic:
    array = tensor.numpy()
    if array.dtype.kind == like.dtype.kind:
        array = array.astype(like.dtype, copy=False)
    return array[()] if isinstance(like, np.generic) else array


def check_writable(array: Array) -> None:
    check_no_overlap(array.shape, array.strides, array)
    if not array.flags.writeable:
        raise ValueError("cannot write to a read-only array: copy it first")


def write_back(tensor: torch.Tensor, array: Array) -> None:
    """Stores what `to_tensor` gave, if that was a copy."""
    values = tensor.numpy()
    if not np.may_share_memory(values, array):
        np.copyto(array, values)
