"""Says what went wrong on which rank, with the likeliest cause first."""

import linecache
import os
import re
from collections.abc import Iterable, Mapping

from ..members import name_ranks
from ..processes import describe_exit, is_secondary
from .worker import Outcome

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_PLUGIN = os.path.dirname(__file__)


def by_blame(failures: Mapping[int, Outcome]) -> list[int]:
    """A rank that dies makes its peers raise, and so does one that gives a bad argument."""

    def innocence(rank: int) -> tuple[bool, bool]:
        return failures[rank].exit_code is None, is_secondary(failures[rank].error)

    return sorted(failures, key=innocence)


def headline(outcome: Outcome, summary: str | None) -> str:
    if outcome.exit_code is not None:
        return describe_exit(outcome.exit_code)
    summary = summary or f"{type(outcome.error).__name__}: {outcome.error}"
    return "failed: " + summary.strip().partition("\n")[0]


def sections(entries: Iterable[tuple[int, str, str]]) -> str:
    """From (rank, title, text). Ranks with the same to say say it once."""
    ranks_of: dict[tuple[str, str], list[int]] = {}
    for rank, title, text in entries:
        ranks_of.setdefault((title, text.strip("\n")), []).append(rank)
    return "\n\n".join(
        f"[{name_ranks(sorted(ranks))}] {title}\n{text}".rstrip()
        for (title, text), ranks in ranks_of.items()
    )


def readable_stacks(dump: str) -> str:
    """faulthandler's, in a traceback's order and with the source, and the main thread's first."""
    threads: list[list[re.Match[str]]] = []
    for line in dump.splitlines():
        if line.startswith(("Thread 0x", "Current thread 0x")):
            threads.append([])
        elif threads and (frame := _FRAME.fullmatch(line)):
            threads[-1].insert(0, frame)
    lines = []
    for number, frames in enumerate(filter(None, reversed(threads))):
        ours = [at for at, frame in enumerate(frames) if os.path.dirname(frame[1]) == _PLUGIN]
        # From the plugin's last frame on, unless that leaves nothing.
        first = min(ours[-1] + 1, len(frames) - 1) if ours else 0
        lines += ["Another thread:"] if number else []
        for frame in frames[first:]:
            lines.append(f'  File "{frame[1]}", line {frame[2]}, in {frame[3]}')
            if source := linecache.getline(frame[1], int(frame[2])).strip():
                lines.append(f"    {source}")
    return "\n".join(lines)
