"""Formats the report of a failed distributed test: a section per rank, likeliest cause first."""

import linecache
import os
import re
from collections.abc import Iterable, Mapping

from ..comm.members import name_ranks
from ..runtime.processes import describe_exit, is_secondary
from .worker import Outcome

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_PLUGIN = os.path.dirname(__file__)


def describe(
    outcomes: Mapping[int, Outcome],
    failures: Mapping[int, Outcome],
    described: Mapping[int, tuple[str, str] | None],
    stacks: Mapping[int, str],
    timeout: float,
) -> tuple[str, str]:
    """Returns a one-line summary and the full report. All the mappings are keyed by rank.

    - `outcomes`: the result of each rank that has returned, raised or died.
    - `failures`: the outcomes that count as failures. If it is empty, the test timed out after
      `timeout` seconds.
    - `described`: pytest's (summary, traceback) from each rank that could provide them.
    - `stacks`: the faulthandler dump of each rank that has died or is still running.
    """
    entries = []
    # List dead ranks first. List last the errors that may only be a consequence of another rank's
    # failure, such as a lost peer or a mismatched collective.
    for rank in sorted(failures, key=lambda r: (r not in stacks, is_secondary(failures[r].error))):
        line, text = described.get(rank) or (None, failures[rank].trace)
        text = readable_stacks(stacks[rank]) if rank in stacks else text
        entries.append((rank, headline(failures[rank], line), text))
    running = [rank for rank in stacks if rank not in outcomes]
    for rank in running:
        stack = readable_stacks(stacks[rank]) or "  (no stack dump was received)"
        entries.append((rank, "still running, here:", stack))
    for rank, outcome in outcomes.items():
        if rank not in failures:
            entries.append((rank, "had skipped" if outcome.is_failure else "had returned", ""))
    if not failures:
        return f"{name_ranks(running)} timed out after {timeout:g} s", sections(entries)
    alike = sorted(rank for rank, title, _ in entries if title == entries[0][1])
    return f"{name_ranks(alike)} {entries[0][1]}", sections(entries)


def headline(outcome: Outcome, summary: str | None) -> str:
    """Returns one line on how a rank failed: how its process exited, or what it raised.

    `summary` is pytest's one-line description of the exception, if there is one.
    """
    if outcome.exit_code is not None:
        return describe_exit(outcome.exit_code)
    summary = summary or f"{type(outcome.error).__name__}: {outcome.error}"
    return "failed: " + summary.strip().partition("\n")[0]


def sections(entries: Iterable[tuple[int, str, str]]) -> str:
    """Formats (rank, title, text) entries. Ranks with the same title and text share a section."""
    ranks_of: dict[tuple[str, str], list[int]] = {}
    for rank, title, text in entries:
        ranks_of.setdefault((title, text.strip("\n")), []).append(rank)
    return "\n\n".join(
        f"[{name_ranks(sorted(ranks))}] {title}\n{text}".rstrip()
        for (title, text), ranks in ranks_of.items()
    )


def readable_stacks(dump: str) -> str:
    """Reformats a faulthandler dump like a Python traceback, with the main thread first.

    Frames are listed outermost first, each with its line of source.
    """
    threads: list[list[re.Match[str]]] = []
    for line in dump.splitlines():
        if line.startswith(("Thread 0x", "Current thread 0x")):
            threads.append([])
        elif threads and (frame := _FRAME.fullmatch(line)):
            threads[-1].insert(0, frame)
    lines = []
    for number, frames in enumerate(filter(None, reversed(threads))):
        ours = [at for at, frame in enumerate(frames) if os.path.dirname(frame[1]) == _PLUGIN]
        # Hide the plugin's frames and their callers, but always show at least one frame.
        first = min(ours[-1] + 1, len(frames) - 1) if ours else 0
        lines += ["Another thread:"] if number else []
        for frame in frames[first:]:
            lines.append(f'  File "{frame[1]}", line {frame[2]}, in {frame[3]}')
            if source := linecache.getline(frame[1], int(frame[2])).strip():
                lines.append(f"    {source}")
    return "\n".join(lines)
