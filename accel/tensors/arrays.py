"""Converts NumPy arrays to tensors and back, so that the collectives can accept arrays."""

from typing import Any, TypeAlias

import numpy as np
import torch

from .arguments import check_no_overlap

Array: TypeAlias = np.ndarray[Any, Any]


def to_tensor(array: Array | np.generic) -> torch.Tensor:
    """Returns a contiguous tensor with the array's values, sharing its memory where possible."""
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("masked arrays are not supported: replace masked values with filled()")
    dtype = array.dtype
    if dtype.kind not in "biufc" or dtype.type in (np.longdouble, np.clongdouble):
        raise TypeError(f"NumPy dtype {dtype} is not supported")
    native = np.dtype(f"{dtype.kind}{dtype.itemsize}")
    usable = np.require(array, native, ["C", "A", "W", "E"])
    # Flatten and then restore the shape, to get regular strides. NumPy counts an axis of length 1
    # as contiguous whatever its stride.
    flat = usable.reshape(-1).view(native)
    return torch.from_numpy(flat if flat.size > 1 else flat.copy()).view(usable.shape)


def from_tensor(tensor: torch.Tensor, like: Array | np.generic) -> Array | np.generic:
    """Converts a result to an array, or to a NumPy scalar if the input `like` was a scalar.

    The result gets the dtype of `like`, unless it is of another kind, as the mean of integers is.
    """
    array = tensor.numpy()
    if array.dtype.kind == like.dtype.kind:
        array = array.astype(like.dtype, copy=False)
    return array[()] if isinstance(like, np.generic) else array


def check_writable(array: Array) -> None:
    check_no_overlap(array.shape, array.strides, array)
    if not array.flags.writeable:
        raise ValueError("cannot write to a read-only array: copy it first")


def write_back(tensor: torch.Tensor, array: Array) -> None:
    """Copies `tensor` into `array`, unless `to_tensor` made the two share memory."""
    values = tensor.numpy()
    if not np.may_share_memory(values, array):
        np.copyto(array, values)
