"""The dtypes that accel reduces."""

import torch

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
FLOATS = (torch.float32, torch.float64, torch.bfloat16, torch.float16, *FLOAT8)
SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
UNSIGNED = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
COMPLEX = (torch.complex32, torch.complex64, torch.complex128)
ALL = (*FLOATS, *SIGNED, *UNSIGNED, *COMPLEX, torch.bool)

SIGNED_OF_SIZE = {dtype.itemsize: dtype for dtype in SIGNED}

SATURATING_E4M3 = "float8_e4m3fn (saturating)"
PLAIN_NAMES = {dtype: str(dtype).removeprefix("torch.") for dtype in ALL}


def _e4m3_saturates() -> bool:
    """Returns whether the installed torch saturates when a cast to float8_e4m3fn overflows.

    torch 2.13 gives the largest finite value, and 2.11 gives NaN. accel does the same as torch.
    """
    large = torch.tensor(1e6, dtype=torch.float32, device="cpu")
    return not large.to(torch.float8_e4m3fn).float().isnan()


#: The dtype names that ranks compare before a reduction. float8_e4m3fn has another name where it
#: saturates, so ranks whose versions of torch round differently get a mismatch error.
NAMES = PLAIN_NAMES | ({torch.float8_e4m3fn: SATURATING_E4M3} if _e4m3_saturates() else {})


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype for partial results: float32 for narrower floats, otherwise `dtype`."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
