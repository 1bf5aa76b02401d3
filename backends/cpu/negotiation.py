"""Ranks agree, once per group, on which CPU reducers they all can run."""

import functools
import logging
import operator
import os
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.distributed import ProcessGroup

import accel
from accel import host, log, routing, settings
from accel.errors import AccelError
from accel.members import Members
from accel.reducer import Call, Reducer

from . import extension
from .gloo import GlooReducer
from .link import Link
from .lossy import LossyReducer
from .segment import Address, Segment

_warned = False

_LONGEST_REASON = 300


class Offer(NamedTuple):
    """What one rank brings. It travels as JSON."""

    version: str
    #: Why this rank cannot take part at all.
    error: str | None
    #: Why it cannot use shared memory.
    obstacle: str | None
    transport: str
    chunk_bytes: int | None
    host: str
    pid: int
    #: The cores it may run on, as a hexadecimal mask.
    cores: str
    #: From rank 0 only.
    segment: Address | None


class _Fallback(NamedTuple):
    reason: str
    #: Whether the user is losing speed that they could have.
    avoidable: bool


class _Unavailable(Reducer):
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
    route = routing.route_for(group)
    if isinstance(outcome[-1], GlooReducer):
        # Whatever still holds the group would keep its connections open, and the peers waiting.
        route.on_destroy.append(link.sever)
    return [LossyReducer(link, outcome[-1], route), *outcome]


def _agree(link: Link) -> list[Reducer]:
    """Every decision is made from all ranks' offers, so all ranks make the same one."""
    members = link.members
    offer, instruction_set, segment = _make_offer(members.rank)
    replies = link.gather(offer)
    try:
        members.check_versions([reply[0] for reply in replies])
    except AccelError as error:
        raise _Impasse(str(error)) from None
    offers = [Offer(*reply) for reply in replies]
    if errors := members.summarise([offer.error for offer in offers]):
        raise _Impasse(errors, (rank for rank, offer in enumerate(offers) if offer.error))
    chunk_bytes = min((offer.chunk_bytes for offer in offers if offer.chunk_bytes), default=None)

    shm = _rule_out_shm(offers, members) or _try_shm(
        link, offers, segment, chunk_bytes, instruction_set
    )
    if not isinstance(shm, _Fallback):
        return [shm]
    if insisting := [rank for rank, offer in enumerate(offers) if offer.transport == "shm"]:
        raise _Impasse(
            f"ACCEL_CPU_TRANSPORT=shm is set on {members.name(insisting)}, but shared memory"
            f" cannot be used: {shm.reason}"
        )
    _report(shm, members)
    # gloo keeps a second thread of each rank busy.
    crowded = _cores_per_rank(offers, offer.host) < 2
    gloo = GlooReducer(link, chunk_bytes, crowded, instruction_set)
    return [_Unavailable("shm", shm.reason), gloo]


def _make_offer(rank: int) -> tuple[Offer, str | None, Segment | None]:
    """Problems go into the offer: raising here would leave the peers waiting."""
    error = instruction_set = segment = chunk_bytes = None
    transport, obstacle = "auto", extension.missing_reason
    try:
        chosen = settings.cpu()
        transport, chunk_bytes = chosen.transport, chosen.chunk_bytes
        instruction_set = extension.pick_instruction_set(chosen.isa)
    except AccelError as invalid:
        error = str(invalid)
    if rank == 0 and not obstacle and transport != "gloo":
        try:
            segment = Segment.create()
        except OSError as failure:
            obstacle = f"cannot create shared memory: {failure}"
    offer = Offer(
        version=accel.__version__,
        error=error and error[:_LONGEST_REASON],
        obstacle=obstacle and obstacle[:_LONGEST_REASON],
        transport=transport,
        chunk_bytes=chunk_bytes,
        host=host.identity(),  # only ever used to rule shared memory out
        pid=os.getpid(),
        cores=f"{sum(1 << core for core in host.usable_cores()):x}",
        segment=segment.address if segment else None,
    )
    return offer, instruction_set, segment


def _cores_per_rank(offers: Sequence[Offer], machine: str) -> float:
    masks = [int(offer.cores, 16) for offer in offers if offer.host == machine]
    return functools.reduce(operator.or_, masks).bit_count() / len(masks)


def _rule_out_shm(offers: Sequence[Offer], members: Members) -> _Fallback | None:
    if asking := [rank for rank, offer in enumerate(offers) if offer.transport == "gloo"]:
        return _Fallback(f"ACCEL_CPU_TRANSPORT=gloo is set on {members.name(asking)}", False)
    if obstacles := members.summarise([offer.obstacle for offer in offers]):
        return _Fallback(obstacles, True)
    if (hosts := len({offer.host for offer in offers})) > 1:
        return _Fallback(f"the ranks are on {hosts} hosts", False)
    return None


def _try_shm(
    link: Link,
    offers: Sequence[Offer],
    segment: Segment | None,
    chunk_bytes: int | None,
    instruction_set: str | None,
) -> Reducer | _Fallback:
    from .shm import ShmReducer, Watcher  # needs the extension

    assert instruction_set is not None
    assert offers[0].segment is not None
    members = link.members
    others = [rank for rank, offer in enumerate(offers) if offer.pid != os.getpid()]

    reducer = problem = None
    try:
        segment = segment or Segment.open(Address(*offers[0].segment))
        watcher = Watcher(segment, members, others, link.timeout)
        crowded = _cores_per_rank(offers, offers[0].host) < 1
        reducer = ShmReducer(watcher, chunk_bytes, crowded, instruction_set)
    except OSError as failure:
        problem = f"cannot map rank 0's memory: {failure}"[:_LONGEST_REASON]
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
