"""gloo connections of accel's own, for a group that has only an accelerator's backend."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import ProcessGroup

from accel.base import host, network, torch_internals
from accel.comm import store_gather
from accel.comm.members import Members
from accel.errors import AccelError
from accel.platforms import registry


def connect(group: ProcessGroup, members: Members, seconds: float) -> Any:
    store, cpu = torch_internals.store_of(group), registry.get_platform("cpu")
    # First, because gloo's own wait for a rank ignores Ctrl-C and names nobody.
    offer = host.fingerprint(host.network_namespace()), network.unique_name()
    offers = store_gather.gather(store, "begin to reduce CPU data", members, offer, seconds)
    one_host = len({namespace for namespace, _ in offers}) == 1
    store = dist.PrefixStore(offers[0][1], store)
    try:
        with network.confined(cpu.loopback_environment if one_host else {}):
            return cpu.create_backend(store, members.rank, members.size, timedelta(seconds=seconds))
    except RuntimeError as error:
        raise AccelError(
            "accel reduces CPU data over gloo, which could not connect the ranks. Set"
            f" GLOO_SOCKET_IFNAME to the interface between the hosts. gloo says: {error}"
        ) from error
