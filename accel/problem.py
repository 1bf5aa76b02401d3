"""A string that describes a problem and also carries its cure: what the user can do to fix it."""

from __future__ import annotations


class Problem(str):
    """A message about a problem that the user can fix, such as why a platform is unusable.

    It can be used wherever a plain string is expected. `accel doctor` lists it with its `cure`.
    """

    #: What the user should do, as a full sentence. May be empty.
    cure: str
    #: Whether platform detection raises PlatformError, instead of trying the next platform.
    fatal: bool

    def __new__(cls, text: str, cure: str = "", *, fatal: bool = False) -> Problem:
        problem = super().__new__(cls, text)
        problem.cure, problem.fatal = cure, fatal
        return problem


def with_cure(reason: str) -> str:
    """Returns `reason`, followed by its cure if it is a `Problem` that has one."""
    return f"{reason}. {reason.cure}" if isinstance(reason, Problem) and reason.cure else reason
