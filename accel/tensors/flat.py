"""Any checked tensor as the flat, contiguous one that a reducer is given, and back."""

import torch


def to_read(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The values in logical order, seen as `dtype`: the tensor's own memory, or else a copy."""
    return _flatten(tensor if is_dense(tensor) else _like(tensor).copy_(tensor.detach()), dtype)


def to_write(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """As `to_read`, without the values. `write_back` must follow."""
    return _flatten(tensor if is_dense(tensor) else _like(tensor), dtype)


def write_back(flat: torch.Tensor, tensor: torch.Tensor) -> None:
    # By address: on a device with memory formats of its own, even flattening may copy.
    if flat.data_ptr() != tensor.data_ptr():
        # Inference mode lets this write to any tensor, as the reducers' own stores do.
        with torch.inference_mode():
            tensor.detach().copy_(flat.view(tensor.dtype).view(tensor.shape))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its values are in memory, in order."""
    has_memory = tensor.data_ptr() != 0  # autograd's symbolic zeros have none
    return has_memory and tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if is_dense(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def _like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def _flatten(dense: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dense.stride() == (1,) and not dense.requires_grad:
        return dense if dense.dtype is dtype else dense.view(dtype)
    # Not view(-1): a single element counts as contiguous whatever its stride, and keeps it.
    return dense.detach().as_strided((dense.numel(),), (1,)).view(dtype)
