"""Reasons that come with their cure."""

from __future__ import annotations


class Problem(str):
    """A reason that the user can do something about. `accel doctor` shows its `cure`."""

    cure: str
    #: Whether detection must stop here, rather than go on to the next platform.
    fatal: bool

    def __new__(cls, text: str, cure: str = "", *, fatal: bool = False) -> Problem:
        problem = super().__new__(cls, text)
        problem.cure, problem.fatal = cure, fatal
        return problem


def with_cure(reason: str) -> str:
    return f"{reason}. {reason.cure}" if isinstance(reason, Problem) and reason.cure else reason
