"""A stand-in for torch_npu. Importing it changes the process for good, so only workers do.

Its tensors are plain tensors on the device "npu", over the host's memory.
"""

from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from . import npu

_setup_privateuseone_for_python_backend("npu", npu)

from . import hccl, kernels  # noqa: E402, F401
