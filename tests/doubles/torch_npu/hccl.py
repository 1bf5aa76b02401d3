"""The backend "hccl": gloo carries the bytes, and the limits and the rounding are a vendor's."""

import functools
import os

import torch
import torch.distributed as dist

from .kernels import on_host
from .npu import current_device

reducible = {
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32),
}
#: The dtype of each all-reduce that was run.
log = []

_COMBINE = {"SUM": torch.add, "MAX": torch.fmax, "MIN": torch.fmin}  # these drop NaN
_backends = []


class ProcessGroupHCCL(dist.ProcessGroupGloo):
    def name(self):
        return "hccl"

    def gather(self, tensor):
        mine = tensor.contiguous().view(-1).view(torch.uint8)
        everyone = torch.empty(self.size() * mine.numel(), dtype=torch.uint8, device="cpu")
        self._allgather_base(everyone, mine).wait()
        return everyone.view(tensor.dtype).view(self.size(), *tensor.shape)

    @functools.cached_property
    def has_own_devices(self):
        visible = os.environ.get("ASCEND_RT_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7").split(",")
        devices = self.gather(torch.tensor(int(visible[current_device()]), device="cpu"))
        return devices.unique().numel() == self.size()


def _create(options, _):
    assert options.group_id
    backend = ProcessGroupHCCL(
        options.store, options.group_rank, options.group_size, options.timeout
    )
    _backends.append(backend)  # or torch would hand back its base class
    return backend


def _all_reduce(backend, tensors, options):
    (tensor,) = tensors
    if tensor.dtype not in reducible:
        raise RuntimeError(f"HCCL AllReduce: unsupported data type {tensor.dtype}")
    if not tensor.is_contiguous():
        raise RuntimeError("tensors must be contiguous")
    log.append(tensor.dtype)
    rows = list(backend.gather(on_host(tensor)))
    combine = _COMBINE[options.reduceOp.op.name]
    on_host(tensor).copy_(functools.reduce(combine, reversed(rows)))


def _all_gather(backend, out, source, options):
    on_host(out).copy_(backend.gather(on_host(source)).view(-1))


def _all_to_all(backend, out, source, out_sizes, source_sizes, options):
    spans = backend.gather(on_host(source)).view(backend.size(), backend.size(), -1)
    on_host(out).copy_(spans[:, backend.rank()].reshape(-1))


def _take_over(method, replacement):
    original = getattr(dist.ProcessGroup, method)

    def dispatch(group, first, *arguments):
        tensor = first[0] if isinstance(first, list) else first
        if tensor.is_cpu:
            return original(group, first, *arguments)
        backend = group._get_backend(tensor.device)
        if not backend.has_own_devices:
            raise RuntimeError("HCCL: two ranks are on one device")
        return replacement(backend, first, *arguments)

    setattr(dist.ProcessGroup, method, dispatch)


dist.Backend.register_backend("hccl", _create, extended_api=True, devices=["npu"])
_take_over("allreduce", _all_reduce)
_take_over("_allgather_base", _all_gather)
_take_over("alltoall_base", _all_to_all)
