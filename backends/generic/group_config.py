"""Ranks agree, once per group, on how its device tensors are reduced."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.distributed import ProcessGroup

from accel.base import log, settings, torch_internals
from accel.comm import communicator, store_gather, timeouts
from accel.comm.members import Members
from accel.comm.negotiation import run_on_all_ranks
from accel.platforms.platform import Platform
from accel.platforms.sharing import device_fingerprint, ranks_that_share


@dataclass(frozen=True)
class GroupConfig:
    platform: Platform
    comm: communicator.Communicator
    #: The group's backend for the device. Calling it directly saves microseconds.
    backend: Any
    #: Why the vendor's library cannot be used on this group, or None if it can.
    unusable_reason: str | None
    checks_calls: bool
    quick_reduce: settings.QuickReduce
    members: Members
    #: In seconds.
    timeout: Callable[[], float]
    #: `gather(action, value)` gives every rank's value, through the store.
    gather: Callable[[str, object], list[Any]]


class _Offer(NamedTuple):
    checks_calls: bool
    device: str | None
    quick_reduce: Sequence[Any]


def agree(platform: Platform, group: ProcessGroup) -> GroupConfig:
    """Through the store: the library would hang on a missing rank, or fail on a shared device."""
    members, store = Members.of(group), torch_internals.store_of(group)
    clock = torch_internals.any_backend_of(group, platform.device_type)
    timeout = functools.partial(timeouts.timeout_seconds, clock)

    def gather(action: str, value: object) -> list[Any]:
        return store_gather.gather(store, action, members, value, timeout())

    def make_offer() -> _Offer:
        return _Offer(
            settings.checks_calls(), device_fingerprint(platform), settings.quick_reduce()
        )

    gather_offers = functools.partial(gather, f"begin to reduce {platform.device_type} tensors")
    offers = [_Offer(*offer) for offer in run_on_all_ranks(members, gather_offers, make_offer)]
    backend = torch_internals.backend_of(group, platform.device_type)
    return GroupConfig(
        platform,
        communicator.communicator_for(group),
        backend,
        _unusable_reason(platform, backend, members, offers),
        any(offer.checks_calls for offer in offers),
        _common_quick_reduce(members, offers),
        members,
        timeout,
        gather,
    )


def _common_quick_reduce(members: Members, offers: Sequence[_Offer]) -> settings.QuickReduce:
    chosen = [settings.QuickReduce(*offer.quick_reduce) for offer in offers]
    if len(set(chosen)) == 1:
        return chosen[0]
    reason = f"its settings differ between ranks: {members.summarise(list(map(str, chosen)))}"
    if members.rank == 0:
        log.warn_once(f"accel does without quick-reduce: {reason}")
    return chosen[0]._replace(codec=None, why_off=reason)


def _unusable_reason(
    platform: Platform, backend: Any, members: Members, offers: Sequence[_Offer]
) -> str | None:
    library = platform.dist_backend
    if sharing := ranks_that_share([offer.device for offer in offers]):
        unusable_reason = f"{members.name(sharing)} share a device, which {library} does not allow"
    elif backend is None or backend.name() != library:
        unusable_reason = f"the group has no {library} backend"
    else:
        return None
    notice = f"accel reduces {platform.device_type} tensors through host memory: {unusable_reason}"
    if sharing and members.rank == 0:
        log.warn_once(notice)
    else:
        log.logger.info(notice)
    return unusable_reason
