"""Ranks agree, once per group, on which CPU reducers they all can run."""

import functools
import logging
import operator
import os
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.distributed import ProcessGroup

from accel.base import host, log, settings
from accel.comm.members import Members
from accel.comm.negotiation import run_on_all_ranks, shorten
from accel.comm.reducer import METHODS, Call, Reducer
from accel.errors import AccelError

from ..generic.lossy import LossyReducer
from .gloo.link import Link
from .kernels import extension
from .lossy import GlooExchange
from .net.placement import Placement
from .net.reducers import GlooReducer, HostsReducer, LinkReducer, intra_node_bytes
from .shm.segment import Address, Segment

_warned = False


class Offer(NamedTuple):
    """What one rank brings. It travels as JSON."""

    #: Why it cannot use shared memory.
    obstacle: str | None
    transport: str
    chunk_bytes: int | None
    #: The kernel that it runs on, and its network there. Ranks that differ in either are apart.
    machine: str
    network: str
    pid: int
    #: The cores it may run on, as a hexadecimal mask.
    cores: str
    #: Used if it turns out to be its host's first rank.
    segment: Address | None


class _Fallback(NamedTuple):
    reason: str
    #: Whether the user is losing speed that they could have.
    avoidable: bool


class _Unavailable(Reducer):
    collectives = METHODS

    def __init__(self, name: str, reason: str) -> None:
        self.name, self._reason = name, reason

    def declines(self, call: Call) -> str:
        return self._reason

    def all_reduce(self, call: Call, source: torch.Tensor, out: torch.Tensor) -> None:
        raise AccelError(self._reason)


class _Impasse(AccelError):
    """Raised by all ranks at the same point, so that they stay in step."""


def negotiate(group: ProcessGroup) -> list[Reducer]:
    link = Link.of(group)
    with link:
        try:
            outcome: list[Reducer] | AccelError = _agree(link)
        except _Impasse as impasse:
            outcome = AccelError(str(impasse), impasse.ranks)
    link.rest()
    if isinstance(outcome, AccelError):
        raise outcome
    if isinstance(outcome[-1], LinkReducer):
        # Whatever still holds the group would keep its connections open, and the peers waiting.
        link.comm.on_destroy.append(link.close)
    return [LossyReducer(GlooExchange(link, outcome[-1]), group.rank(), group.size()), *outcome]


def _agree(link: Link) -> list[Reducer]:
    """Every decision is made from all ranks' offers, so all ranks make the same one."""
    members, segment = link.members, None

    def make_offer() -> Offer:
        nonlocal segment
        offer, segment = _make_offer()
        return offer

    offers = [
        Offer(*offer) for offer in run_on_all_ranks(members, link.gather, make_offer, _Impasse)
    ]
    instruction_set = extension.pick_instruction_set(settings.cpu().isa)
    chunk_bytes = min((offer.chunk_bytes for offer in offers if offer.chunk_bytes), default=None)

    insisting = [rank for rank, offer in enumerate(offers) if offer.transport == "shm"]
    placement = Placement([other.machine if insisting else other.network for other in offers])
    apart = _Fallback(f"the ranks are on {len(placement.hosts)} hosts", False)
    cores = _cores_per_rank(offers, offers[members.rank].machine)

    outcome: Reducer | _Fallback | None = _rule_out_shm(offers, members)
    if not outcome and len(placement.hosts) > 1:
        outcome = apart if insisting or len(placement.hosts) == members.size else None
    if not outcome:
        assert instruction_set is not None
        outcome = _try_shm(link, offers, placement, segment, chunk_bytes, cores, instruction_set)
    if isinstance(outcome, HostsReducer):
        return [_Unavailable("shm", apart.reason), outcome]
    if isinstance(outcome, Reducer):
        return [outcome]
    if insisting:
        raise _Impasse(
            f"ACCEL_CPU_TRANSPORT=shm is set on {members.name(insisting)}, but shared memory"
            f" cannot be used: {outcome.reason}"
        )
    _report(outcome, members)
    gloo = GlooReducer(link, chunk_bytes, cores, instruction_set)
    return [_Unavailable("shm", outcome.reason), gloo]


def _make_offer() -> tuple[Offer, Segment | None]:
    chosen, segment, obstacle = settings.cpu(), None, extension.missing_reason
    extension.pick_instruction_set(chosen.isa)  # raises here, where the peers hear of it
    if not obstacle and chosen.transport != "gloo":
        try:
            segment = Segment.create()
        except OSError as failure:
            obstacle = f"cannot create shared memory: {failure}"
    offer = Offer(
        obstacle=obstacle and shorten(obstacle),
        transport=chosen.transport,
        chunk_bytes=chosen.chunk_bytes,
        machine=host.identity(),
        network=host.network_namespace(),
        pid=os.getpid(),
        cores=f"{sum(1 << core for core in host.usable_cores()):x}",
        segment=segment.address if segment else None,
    )
    return offer, segment


def _cores_per_rank(offers: Sequence[Offer], machine: str) -> float:
    masks = [int(offer.cores, 16) for offer in offers if offer.machine == machine]
    return functools.reduce(operator.or_, masks).bit_count() / len(masks)


def _rule_out_shm(offers: Sequence[Offer], members: Members) -> _Fallback | None:
    if asking := [rank for rank, offer in enumerate(offers) if offer.transport == "gloo"]:
        return _Fallback(f"ACCEL_CPU_TRANSPORT=gloo is set on {members.name(asking)}", False)
    if obstacles := members.summarise([offer.obstacle for offer in offers]):
        return _Fallback(obstacles, True)
    return None


def _try_shm(
    link: Link,
    offers: Sequence[Offer],
    placement: Placement,
    own_segment: Segment | None,
    chunk_bytes: int | None,
    cores: float,
    instruction_set: str,
) -> Reducer | _Fallback:
    from .net.intra_node import IntraNodeBuffer  # these need the extension
    from .shm.reducer import ShmReducer, Watcher

    members, ranks = link.members, placement.host_of(link.members.rank)
    others = [index for index, rank in enumerate(ranks) if offers[rank].pid != os.getpid()]
    address = offers[ranks[0]].segment
    assert own_segment is not None
    assert address is not None

    reducer: Reducer | None = None
    problem = intra_node = None
    try:
        segment = own_segment if members.rank == ranks[0] else Segment.open(Address(*address))
        if len(placement.hosts) == 1:
            watcher = Watcher(segment, members, others, link.timeout, link.comm)
            reducer = ShmReducer(watcher, chunk_bytes, cores, instruction_set)
        else:
            if len(ranks) > 1:
                nbytes = intra_node_bytes(members.size, chunk_bytes)
                intra_node = IntraNodeBuffer(
                    segment, link, ranks, others, nbytes, cores < 1, instruction_set
                )
            reducer = HostsReducer(link, placement, intra_node, chunk_bytes, cores, instruction_set)
    except OSError as failure:
        problem = shorten(f"cannot map rank {ranks[0]}'s memory: {failure}")
    problems = members.summarise(link.gather(problem))
    return _Fallback(problems, True) if problems or reducer is None else reducer


def _report(fallback: _Fallback, members: Members) -> None:
    """Warns once, from the group's first rank. Every other time is logged as information."""
    global _warned
    warn = fallback.avoidable and members.rank == 0 and not _warned
    _warned |= fallback.avoidable
    level = logging.WARNING if warn else logging.INFO
    log.logger.log(
        level, "accel reduces CPU tensors over gloo, not shared memory: %s", fallback.reason
    )
