"""Runs a call so that, whatever it raises on one rank, the other ranks do not pair it wrongly.

Peers that are waiting for this rank would otherwise match their call with its next one.

- After an ordinary exception, this rank makes an empty call that is marked as a local error. The
  peers raise CollectiveMismatchError, and the group stays usable.
- After Ctrl-C or an exit, it must not wait for them. The group fails on all ranks instead. So it
  does if the peers' position is unknown, because part of the call has run.

A vendor's library sends nothing for an empty call. So on an accelerator, the peers are told only if
ACCEL_CHECK_CALLS is set.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch

from ..base import c10d_internals
from ..errors import AccelError
from ..tensors import arguments, nesting
from . import order, overtaking
from .communicator import Communicator
from .signature import LOCAL_ERROR, announce
from .task import Plan
from .work import start

Planner: TypeAlias = Callable[..., Plan]

_CPU = torch.device("cpu")


def perform(
    planner: Planner,
    comm: Communicator,
    data: object,
    async_op: bool,
    *options: object,
    for_cpp: bool = False,
) -> Any:
    """Runs the plan from `planner(comm, data, *options)`. Every call on the general path does this.

    Returns the plan's result, or with `async_op` a `Work`. Pass `for_cpp` if torch's C++ code, such
    as DDP, may read the future of that `Work`.
    """
    try:
        try:
            arguments.check_bool("async_op", async_op)
            plan = planner(comm, data, *options)
            earlier = comm.messages.conflicts_with(plan) if comm.messages else None
        except Exception:
            report_bad_call(comm, data, async_op is True)
            raise
        plan = Plan(
            functools.partial(run_job, comm, plan, order.current.strand, earlier), *plan[1:]
        )
        return start(comm, plan, for_cpp) if async_op else comm.run(plan)
    except BaseException as error:
        if not isinstance(error, Exception):
            comm.break_off()
        raise


def expect_exchange(comm: Communicator) -> None:
    """Notes, between two exchanges of one call, that the peers are waiting for the second.

    An exception before that exchange then leaves the group usable.
    """
    comm.has_exchanged = False


def run_job(
    comm: Communicator, plan: Plan, strand: order.Strand, await_messages: Callable[[], None] | None
) -> Any:
    """Runs the job of `plan` for the caller `strand`. Hold the turn of `comm.queue`."""
    comm.has_exchanged = False
    try:
        if strand.overtakers:
            overtaking.check(strand.overtakers, plan.uses())
        if await_messages:
            await_messages()
        return plan.job()
    except Exception as error:
        if not comm.has_exchanged:
            _announce(comm, plan.device or _CPU)
        elif not isinstance(error, AccelError) and plan.device is None:
            comm.break_off()
        raise


def report_bad_call(comm: Communicator, data: object, is_async: bool) -> None:
    device = _where_peers_wait(comm, data)
    if device is None:
        return
    plan = Plan(functools.partial(_announce, comm, device))
    if is_async and device == _CPU:
        comm.submit(plan)
    else:
        with comm.queue.turn(can_vote=device == _CPU):
            plan.job()


def _announce(comm: Communicator, device: torch.device) -> None:
    # Suppress the resulting mismatch error, because this rank's own error is more useful. If a peer
    # was lost, the next call reports that again.
    with contextlib.suppress(AccelError):
        announce(LOCAL_ERROR, comm.reducers(device))


def _where_peers_wait(comm: Communicator, data: object) -> torch.device | None:
    """Guesses from this rank's data which device the peers' call is on. None means no guess.

    If the data has any Python numbers, the answer is the CPU, because they are reduced first.
    """
    try:
        nesting.check_limits(data)
        leaves = nesting.leaves(data)
    except Exception:  # the data is what was wrong with the call
        leaves = [None]
    if not leaves or any(isinstance(leaf, int | float | complex) for leaf in leaves):
        return _CPU
    if isinstance(leaves[0], np.ndarray | np.generic):
        return _CPU
    if isinstance(leaves[0], torch.Tensor) and not leaves[0].is_meta:
        return leaves[0].device
    group = comm.group
    serves_cpu = group is not None and c10d_internals.backend_of(group, "cpu") is not None
    return comm.accelerator or (_CPU if serves_cpu else None)
