"""The GPUs that the tests compile the Triton kernels for. Compiling needs no GPU."""

import torch

#: For each architecture, the arguments of Triton's `GPUTarget`: backend, architecture, warp size.
TARGETS = {
    "gfx942": ("hip", "gfx942", 64),
    "gfx950": ("hip", "gfx950", 64),
    "sm_90": ("cuda", 90, 32),
}
#: Each architecture's float8 type: as a torch dtype, as a pointer in a Triton signature, and as it
#: appears in Triton's IR.
FLOAT8 = {
    "gfx942": (torch.float8_e4m3fnuz, "*fp8e4b8", "f8E4M3FNUZ>"),
    "gfx950": (torch.float8_e4m3fn, "*fp8e4nv", "f8E4M3FN>"),
    "sm_90": (torch.float8_e4m3fn, "*fp8e4nv", "f8E4M3FN>"),
}
