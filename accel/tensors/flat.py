"""Converts tensors of any shape and strides to flat, contiguous tensors, and back.

Reducers, the implementations of the collectives, work only on flat, contiguous tensors.
"""

import ctypes

import torch


def to_read(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns the tensor's values as a flat, contiguous tensor, reinterpreted as `dtype`.

    The result is a view if `is_dense(tensor)`, and a copy otherwise.
    """
    return _flatten(tensor if is_dense(tensor) else _like(tensor).copy_(tensor.detach()), dtype)


def to_write(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns a flat, contiguous buffer of `dtype` in which to write the tensor's new values.

    The buffer is a view if `is_dense(tensor)`, and uninitialised memory otherwise. Call
    `write_back` after filling it.
    """
    return _flatten(tensor if is_dense(tensor) else _like(tensor), dtype)


def alias(dense: torch.Tensor) -> torch.Tensor:
    """Returns a new flat tensor on the memory of a dense one, with no ties in autograd."""
    return dense.data if dense.stride() == (1,) else dense.data.as_strided((dense.numel(),), (1,))


def write_back(flat: torch.Tensor, tensor: torch.Tensor) -> None:
    """Copies the buffer `flat` into `tensor`, unless it is a view of `tensor` already."""
    # Compare addresses instead of calling `is_dense`: on a device that has its own memory formats,
    # even flattening a contiguous tensor may copy it.
    if flat.data_ptr() != tensor.data_ptr():
        # Inference mode allows writing to any tensor, even an inference tensor, as kernels can.
        with torch.inference_mode():
            tensor.detach().copy_(flat.view(tensor.dtype).view(tensor.shape))


def is_dense(tensor: torch.Tensor) -> bool:
    """Returns whether the tensor's memory holds exactly its values, in row-major order."""
    has_memory = tensor.data_ptr() != 0  # autograd's zero tensors have no memory
    return has_memory and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Returns `tensor` itself if `is_dense(tensor)`, and a contiguous copy otherwise."""
    return tensor if is_dense(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def fresh(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a contiguous copy, whose strides and alignment depend on the shape alone."""
    return tensor.new_empty(tensor.shape).copy_(tensor)


def over_memory(owner: object, address: int, nbytes: int) -> torch.Tensor:
    """Returns a byte tensor at `address`, whose storage keeps `owner` alive."""
    memory = (ctypes.c_char * nbytes).from_address(address)
    memory.owner = owner  # type: ignore[attr-defined]
    return torch.frombuffer(memory, dtype=torch.uint8)


def _like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def _flatten(dense: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dense.stride() == (1,) and not dense.requires_grad:
        return dense if dense.dtype is dtype else dense.view(dtype)
    # view(-1) would not do: a one-element tensor counts as contiguous whatever its stride, and
    # view(-1) would keep that stride.
    return dense.detach().as_strided((dense.numel(),), (1,)).view(dtype)
