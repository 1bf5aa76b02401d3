"""Takes a team through one test's steps, and makes the test's outcome of the ranks'."""

import math
import sys
import time
import unittest
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import pytest

from ..comm.members import name_ranks
from ..runtime.processes import is_secondary
from . import failures, steps
from .team import Team
from .worker import Outcome

# After one rank fails, how long the others have to report. One of them may be the cause.
_GRACE_SECONDS = 1.0
# For what should take no time, but may be waiting for a rank or a device that is stuck.
_BRIEF_SECONDS = 4.0
_SKIPS = (pytest.skip.Exception, pytest.xfail.Exception, unittest.SkipTest)


def _has_failed(outcome: Outcome) -> bool:
    return outcome.is_failure and not isinstance(outcome.error, _SKIPS)


class Supervisor:
    def __init__(self, item: pytest.Function, team: Team) -> None:
        self._item, self._team = item, team
        self._is_live = item.config.getoption("capture") in ("no", "tee-sys")
        self._allowed = self._deadline = math.inf
        #: Whether every rank has answered all that it was asked.
        self.are_idle = True

    def allow(self, seconds: float) -> None:
        self._allowed, self._deadline = seconds, time.monotonic() + seconds

    def prepare(self, function: Callable[..., object], *arguments: object) -> None:
        self.pass_on_skip(self._step(function, *arguments))

    def test(self, body: steps.Body) -> dict[int, Outcome]:
        """Raises unless each rank has returned or skipped, and has torn its fixtures down."""
        outcomes = self._step(steps.call, body)
        torn_down = self._step(steps.tear_down)
        self._pass_on([outcome.value for outcome in torn_down.values() if outcome.value])
        return outcomes

    def pass_on_skip(self, outcomes: Mapping[int, Outcome]) -> None:
        skips = {rank: o.error for rank, o in outcomes.items() if o.error is not None}
        for error in skips.values():
            who = "" if len(skips) == self._team.size else f"{name_ranks(list(skips))}: "
            if isinstance(error, pytest.xfail.Exception):
                raise pytest.xfail.Exception(f"{who}{error}")
            raise pytest.skip.Exception(f"{who}{error}", _use_item_location=True)

    def have_a_sound_group(self) -> bool:
        self._team.start(steps.check_group)
        outcomes = self._team.gather(seconds=_BRIEF_SECONDS, grace=lambda _: 0).values()
        self.are_idle = len(outcomes) == self._team.size
        return self.are_idle and not any(outcome.is_failure for outcome in outcomes)

    def hand_over_output(self) -> None:
        if self._is_live:
            return self._echo(whole_lines=False)
        for number, rank in enumerate(self._team.ranks):
            for name, output in (("stdout", rank.stdout), ("stderr", rank.stderr)):
                self._item.add_report_section("call", f"{name} of rank {number}", output.read())

    def _step(self, function: Callable[..., object], *arguments: object) -> dict[int, Outcome]:
        team, self.are_idle = self._team, False
        team.start(function, *arguments)
        try:
            outcomes = team.gather(
                seconds=self._deadline - time.monotonic(),
                grace=lambda outcome: _GRACE_SECONDS if _has_failed(outcome) else math.inf,
                meanwhile=self._echo if self._is_live else None,
            )
        except (pytest.fail.Exception, KeyboardInterrupt) as interruption:  # as by pytest-timeout
            self._show_stacks(interruption)
            raise
        if len(outcomes) < team.size or any(map(_has_failed, outcomes.values())):
            self._fail(outcomes)
        self.are_idle = True
        return outcomes

    def _pass_on(self, by_rank: Sequence[steps.Remarks]) -> None:
        for warning in dict.fromkeys(each for remarks in by_rank for each in remarks.warnings):
            warnings.showwarning(*warning)
        for remarks in by_rank:
            known = list(map(repr, self._item.user_properties))
            self._item.user_properties += [p for p in remarks.properties if repr(p) not in known]

    def _echo(self, whole_lines: bool = True) -> None:
        for number, rank in enumerate(self._team.ranks):
            for stream, output in ((sys.stdout, rank.stdout), (sys.stderr, rank.stderr)):
                for line in output.read(whole_lines=whole_lines).splitlines():
                    print(f"[rank {number}] {line}", file=stream, flush=True)

    def _show_stacks(self, interruption: BaseException) -> None:
        stacks = self._team.stacks(range(self._team.size))
        text = failures.sections(
            (rank, "here:", failures.readable_stacks(dump)) for rank, dump in stacks.items()
        )
        if isinstance(interruption, KeyboardInterrupt):  # the test will have no report
            self._item.config.add_cleanup(lambda: print(text, file=sys.stderr))
        else:
            self._item.add_report_section("call", "stacks of the ranks", text)

    def _fail(self, outcomes: Mapping[int, Outcome]) -> NoReturn:
        team = self._team
        failed = {rank: outcome for rank, outcome in outcomes.items() if _has_failed(outcome)}
        living = [rank for rank, outcome in outcomes.items() if outcome.exit_code is None]
        stacks = team.stacks([rank for rank in range(team.size) if rank not in living])
        described = self._ask(steps.describe_failure, living)
        self._pass_on(list(self._ask(steps.remarks, described).values()))
        # Without the others, so that a fixture's collectives fail rather than wait.
        team.kill(rank for rank in range(team.size) if rank not in described)
        self._ask(steps.tear_down, described)

        summary, report = failures.describe(outcomes, failed, described, stacks, self._allowed)
        if (expected := self._as_xfail_expects(failed)) is not None:
            self._item.add_report_section("call", "failure of the ranks", report)
            raise expected
        pytest.fail(f"{summary}\n\n{report}", pytrace=False)

    def _ask(self, question: Callable[[], object], ranks: Iterable[int]) -> dict[int, Any]:
        """The answers that come soon."""
        self._team.start(question, on=(ranks := list(ranks)))
        answers = self._team.gather(ranks, seconds=_BRIEF_SECONDS)
        return {rank: outcome.value for rank, outcome in answers.items() if not outcome.is_failure}

    def _as_xfail_expects(self, failed: Mapping[int, Outcome]) -> BaseException | None:
        """`xfail(raises=...)` goes by the class of one error, which must then stand for all."""
        errors = [outcome.error for outcome in failed.values()]
        errors = [error for error in errors if not is_secondary(error)] or errors
        for mark in self._item.iter_markers("xfail"):
            if errors and (raises := mark.kwargs.get("raises")) is not None:
                kinds = raises if isinstance(raises, type | tuple) else type(errors[0])
                if all(isinstance(error, kinds) for error in errors):
                    return errors[0]
        return None
