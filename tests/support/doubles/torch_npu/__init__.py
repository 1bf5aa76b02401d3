"""A stand-in for torch_npu, Huawei's torch extension for Ascend devices.

Its tensors are ordinary tensors on the device "npu", stored in host memory. Importing it changes
torch irreversibly, so never import it in pytest's own process.
"""

from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from . import npu

_setup_privateuseone_for_python_backend("npu", npu)

from . import hccl, kernels  # noqa: E402, F401
