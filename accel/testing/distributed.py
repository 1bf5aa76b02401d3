"""Runs one test's body on every rank."""

import logging
import os
import sys
import warnings
from collections.abc import Mapping

import pytest

from ..platforms import registry
from . import failures, fixtures, modules, pickling, steps
from .marks import Distributed, Misuse
from .pool import Pool
from .supervisor import Supervisor

# Starting is not the test's doing, and may take longer than a short test may.
_START_SECONDS = 120.0
# The group must outwait the test, or ranks would give up before their stacks are taken.
_GROUP_MARGIN_SECONDS = 60.0
_TRIAL_SECONDS = 300.0


def run(item: pytest.Function, plan: Distributed, pool: Pool, forced: Mapping[str, str]) -> None:
    """`forced` has variables that the ranks get whatever the test's fixtures have done."""
    sources = modules.sources_for(item.config, item.path, item.module)
    body = _body(item, plan)
    environment = {**os.environ, **forced}
    environment.pop("PYTEST_CURRENT_TEST", None)
    key = plan.world_size, frozenset(environment.items()), tuple(registry.registered())
    is_shared = plan.init and not plan.fresh
    used = pool.take(key) if is_shared else None
    team = used or pool.new_team(plan.world_size, environment)
    ranks, is_kept = Supervisor(item, team), False
    try:
        ranks.allow(max(plan.timeout, _START_SECONDS))
        ranks.prepare(steps.enter, sys.path, os.getcwd(), sources)
        if not used:
            ranks.prepare(steps.choose_platform, registry.registered())
        if plan.init:
            ranks.prepare(steps.join, max(plan.timeout, _START_SECONDS) + _GROUP_MARGIN_SECONDS)
        ranks.allow(plan.timeout)
        outcomes = ranks.test(body)
        is_kept = is_shared and ranks.have_a_sound_group()
    finally:
        try:
            ranks.hand_over_output()
        finally:
            if is_kept:
                pool.keep(key, team)
            else:
                team.close(gently=ranks.are_idle)
    ranks.pass_on_skip(outcomes)


def try_the_device(config: pytest.Config, pool: Pool) -> str | None:
    """Why a rank cannot compute on the platform's first device, or None if it can."""
    team = pool.new_team(1, os.environ)
    try:
        for step in (
            (steps.enter, sys.path, os.getcwd(), modules.sources_for(config)),
            (steps.choose_platform, registry.registered()),
            (steps.try_the_device,),
        ):
            team.start(*step)
            outcome = team.gather(seconds=_TRIAL_SECONDS).get(0)
            if outcome is None:
                return f"hung for {_TRIAL_SECONDS:g} s"
            if outcome.is_failure:
                return failures.headline(outcome, None)
    finally:
        team.close()
    return None


def _body(item: pytest.Function, plan: Distributed) -> steps.Body:
    size = item.funcargs.get("world_size", plan.world_size)
    if not isinstance(size, fixtures.OnRanks) and size != plan.world_size:
        raise Misuse(
            f"the fixture world_size is {size!r}, but the test is for {plan.world_size} ranks:"
            " give the size to pytest.mark.distributed, or parametrize the test by it"
        )
    # Not the signature's parameters: mock.patch or a default may fill some.
    names = item._fixtureinfo.argnames
    body = steps.Body(
        item.obj,
        fixtures.for_ranks({name: item.funcargs[name] for name in names}),
        item.stash.get(fixtures.DEFERRED, []),
        [entry for entry in warnings.filters if pickling.obstacle(entry) is None],
        logging.getLogger().level,
        os.environ.get("PYTEST_CURRENT_TEST", item.nodeid),
    )
    if reason := pickling.obstacle(body):
        raise Misuse(_explain_unsendable(body, reason))
    return body


def _explain_unsendable(body: steps.Body, reason: str) -> str:
    for arguments in (body.arguments, *(fixture.arguments for fixture in body.fixtures)):
        for name, value in arguments.items():
            if not isinstance(value, fixtures.OnRanks) and (own := pickling.obstacle(value)):
                return (
                    f"{name!r} cannot be sent to the ranks: {own}. Give the test plain data, or"
                    " let the fixture take accel_ctx, which makes it run on each rank"
                )
    return f"the test, or its instance, cannot be sent to the ranks: {reason}"
