"""Runs one test's body on every rank, and ends as that test should."""

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import pytest

from .. import registry
from ..members import name_ranks
from . import fixtures, modules, parcels, steps, verdicts
from .marks import Distributed
from .pool import Pool
from .team import Team
from .worker import Outcome

# After one rank fails, how long the others have to report. One of them may be the cause.
_GRACE_SECONDS = 1.0
# For what should take no time, but may be waiting for a rank or a device that is stuck.
_BRIEF_SECONDS = 4.0
# The group must outwait the test, or ranks would give up before their stacks are taken.
_GROUP_MARGIN_SECONDS = 60.0
_SKIPS = (pytest.skip.Exception, pytest.xfail.Exception)


def run(item: pytest.Function, plan: Distributed, pool: Pool, forced: Mapping[str, str]) -> None:
    """`forced` has variables that the ranks get whatever the test's fixtures have done."""
    body = _body(item)
    environment = {**os.environ, **forced}
    environment.pop("PYTEST_CURRENT_TEST", None)
    key = plan.world_size, frozenset(environment.items()), tuple(registry.registered())
    is_shared = plan.init and not plan.fresh
    used = pool.take(key) if is_shared else None
    team = used or pool.new_team(plan.world_size, environment)
    test, has_passed = _Run(item, team, plan.timeout), False
    try:
        test.step(
            steps.enter,
            sys.path,
            os.getcwd(),
            modules.sources_for(item.config, item.path, item.module),
        )
        if not used:
            test.step(steps.choose_platform, registry.registered())
        if plan.init:
            test.step(steps.join, plan.timeout + _GROUP_MARGIN_SECONDS)
        test.restart_clock()
        test.step(steps.call, body)
        _pass_on(item, test.step(steps.tear_down))
        has_passed = True
    finally:
        try:
            test.hand_over_output()
            is_kept = is_shared and (has_passed or test.all_skipped) and _is_healthy(team)
        except BaseException:
            team.close()
            raise
        pool.keep(key, team) if is_kept else team.close(gently=has_passed)


def try_the_device(config: pytest.Config, pool: Pool, seconds: float) -> str | None:
    """Why a rank cannot compute on the platform's first device, or None if it can."""
    team = pool.new_team(1, os.environ)
    sources = modules.sources_for(config)
    try:
        for step in (
            (steps.enter, sys.path, os.getcwd(), sources),
            (steps.choose_platform, registry.registered()),
            (steps.try_the_device,),
        ):
            team.start(*step)
            outcome = team.gather(seconds=seconds).get(0)
            if outcome is None:
                return f"hung for {seconds:g} s"
            if outcome.is_failure:
                return verdicts.headline(outcome, None)
    finally:
        team.close()
    return None


def _body(item: pytest.Function) -> steps.Body:
    # Not the signature's parameters: mock.patch or a default may fill some.
    names = item._fixtureinfo.argnames
    arguments = fixtures.for_ranks({name: item.funcargs[name] for name in names})
    on_ranks = [value for value in item.funcargs.values() if isinstance(value, fixtures.OnRanks)]
    name = os.environ.get("PYTEST_CURRENT_TEST", item.nodeid)
    filters = [entry for entry in warnings.filters if parcels.obstacle(entry) is None]
    return steps.Body(item.obj, arguments, on_ranks, filters, name)


def _explain_unsendable(body: steps.Body, error: Exception) -> str:
    given = {**body.arguments}
    for fixture in body.fixtures:
        given |= fixture.arguments
    plain = {name: v for name, v in given.items() if not isinstance(v, fixtures.OnRanks)}
    for name, value in plain.items():
        if reason := parcels.obstacle(value):
            return (
                f"{name!r} cannot be sent to the ranks: {reason}. Give the test plain data, or"
                " let the fixture take accel_ctx, which makes it run on each rank"
            )
    return f"the test, or its instance, cannot be sent to the ranks: {error}"


def _pass_on(item: pytest.Function, by_rank: Sequence[steps.Remarks]) -> None:
    for warning in dict.fromkeys(each for remarks in by_rank for each in remarks.warnings):
        warnings.showwarning(*warning)
    _record(item, [remarks.properties for remarks in by_rank])


def _record(item: pytest.Function, by_rank: Iterable[Sequence[tuple[str, object]]]) -> None:
    for properties in by_rank:
        known = list(map(repr, item.user_properties))
        item.user_properties += [each for each in properties if repr(each) not in known]


def _is_healthy(team: Team) -> bool:
    for step in (steps.tear_down, steps.check_group):
        team.start(step)
        outcomes = team.gather(seconds=_BRIEF_SECONDS, grace=lambda _: 0).values()
        if sum(not outcome.is_failure for outcome in outcomes) < team.size:
            return False
    return True


def _grace(outcome: Outcome) -> float:
    return _BRIEF_SECONDS if isinstance(outcome.error, _SKIPS) else _GRACE_SECONDS


class _Run:
    def __init__(self, item: pytest.Function, team: Team, timeout: float) -> None:
        self._item, self._team, self._timeout = item, team, timeout
        self._is_live = item.config.getoption("capture") in ("no", "tee-sys")
        self.all_skipped = False
        # Starting is not the test's doing, and may take longer than a short test may.
        self._allowed = max(timeout, _GROUP_MARGIN_SECONDS)
        self._began = time.monotonic()

    def restart_clock(self) -> None:
        self._allowed, self._began = self._timeout, time.monotonic()

    def step(self, function: Callable[..., object], *arguments: object) -> list[steps.Remarks]:
        """Each rank's result. Anything else ends the test."""
        team = self._team
        try:
            team.start(function, *arguments)
        except Exception as error:
            if not isinstance(arguments[0], steps.Body):
                raise
            unsendable = _explain_unsendable(arguments[0], error)
            raise pytest.fail.Exception(unsendable, pytrace=False) from None
        try:
            outcomes = team.gather(
                seconds=self._began + self._allowed - time.monotonic(),
                grace=_grace,
                meanwhile=self._echo if self._is_live else None,
            )
        except (pytest.fail.Exception, KeyboardInterrupt) as interruption:  # as by pytest-timeout
            self._show_stacks(interruption)
            raise
        if sum(not outcome.is_failure for outcome in outcomes.values()) < team.size:
            self._end(outcomes)
        return [outcome.value for outcome in outcomes.values()]

    def hand_over_output(self) -> None:
        if self._is_live:
            return self._echo(whole_lines=False)
        for number, rank in enumerate(self._team.ranks):
            for name, output in (("stdout", rank.stdout), ("stderr", rank.stderr)):
                self._item.add_report_section("call", f"{name} of rank {number}", output.read())

    def _echo(self, whole_lines: bool = True) -> None:
        for number, rank in enumerate(self._team.ranks):
            for stream, output in ((sys.stdout, rank.stdout), (sys.stderr, rank.stderr)):
                for line in output.read(whole_lines=whole_lines).splitlines():
                    print(f"[rank {number}] {line}", file=stream, flush=True)

    def _show_stacks(self, interruption: BaseException) -> None:
        stacks = self._team.stacks(range(self._team.size))
        text = verdicts.sections(
            (rank, "here:", verdicts.readable_stacks(dump)) for rank, dump in stacks.items()
        )
        if isinstance(interruption, KeyboardInterrupt):  # the test will have no report
            self._item.config.add_cleanup(lambda: print(text, file=sys.stderr))
        else:
            self._item.add_report_section("call", "stacks of the ranks", text)

    def _end(self, outcomes: Mapping[int, Outcome]) -> NoReturn:
        ended = {rank: outcome for rank, outcome in outcomes.items() if outcome.is_failure}
        failures = {rank: o for rank, o in ended.items() if not isinstance(o.error, _SKIPS)}
        if ended and not failures:
            self.all_skipped = len(outcomes) == self._team.size
            self._skip(ended)
        summary, report = self._describe(outcomes, failures)
        culprit = failures[verdicts.by_blame(failures)[0]].error if failures else None
        if culprit and any("raises" in mark.kwargs for mark in self._item.iter_markers("xfail")):
            self._item.add_report_section("call", "failure of the ranks", report)
            raise culprit  # the mark goes by its class
        pytest.fail(f"{summary}\n\n{report}", pytrace=False)

    def _skip(self, ended: Mapping[int, Outcome]) -> NoReturn:
        first = next(iter(ended.values())).error
        who = "" if len(ended) == self._team.size else f"{name_ranks(list(ended))}: "
        if isinstance(first, pytest.xfail.Exception):
            pytest.xfail(f"{who}{first}")
        raise pytest.skip.Exception(f"{who}{first}", _use_item_location=True)

    def _ask(self, question: Callable[[], object], ranks: Sequence[int]) -> dict[int, Any]:
        """The answers that come soon."""
        self._team.start(question, on=ranks)
        answers = self._team.gather(ranks, seconds=_BRIEF_SECONDS)
        return {rank: outcome.value for rank, outcome in answers.items() if outcome.value}

    def _describe(
        self, outcomes: Mapping[int, Outcome], failures: Mapping[int, Outcome]
    ) -> tuple[str, str]:
        team = self._team
        running = [rank for rank in range(team.size) if rank not in outcomes]
        raised = [rank for rank, outcome in failures.items() if outcome.exit_code is None]
        stacks = team.stacks([*running, *(rank for rank in failures if rank not in raised)])
        _record(self._item, self._ask(steps.recorded, raised).values())
        described = self._ask(steps.describe_failure, raised)

        entries = []
        for rank in verdicts.by_blame(failures):
            line, text = described.get(rank, (None, failures[rank].trace))
            text = text if rank in raised else verdicts.readable_stacks(stacks[rank])
            entries.append((rank, verdicts.headline(failures[rank], line), text))
        for rank in running:
            stack = verdicts.readable_stacks(stacks[rank]) or "  (it gave no stack)"
            entries.append((rank, "still running, here:", stack))
        for rank, outcome in outcomes.items():
            if rank not in failures:
                entries.append((rank, "had skipped" if outcome.error else "had returned", ""))
        if failures:
            alike = [rank for rank, title, _ in entries if title == entries[0][1]]
            summary = f"{name_ranks(sorted(alike))} {entries[0][1]}"
        else:
            summary = f"{name_ranks(running)} timed out after {self._allowed:g} s"
        return summary, verdicts.sections(entries)
