"""Words an analysis as a report of at most 40 lines, whatever the number of ranks."""

import collections
from collections.abc import Iterator, Sequence

from .analysis import Analysis, PendingCall
from .snapshots import CREATION, MAX_LINES, Finding, Silence, Snapshot, Wait, to_runs

_LIST_CHARACTERS, _MOST_WAITING_LINES, _FRAMES = 30, 14, 4
_REASONS = {
    None: ("it is in no collective", "they are in no collective"),
    Silence.STOPPED: ("it is stopped", "they are stopped"),
    Silence.HOLDS_GIL: ("it holds the GIL, as in C code", "they hold the GIL, as in C code"),
    Silence.GONE: (
        "it has died, left the job, or not yet started accel",
        "they have died, left the job, or not yet started accel",
    ),
    Silence.NO_ANSWER: (
        "it does not answer, so it is stopped, dead, holding the GIL or cut off",
        "they do not answer, so they are stopped, dead, holding the GIL or cut off",
    ),
}


def finding_of(analysis: Analysis) -> Finding:
    snapshots, causes = analysis.snapshots, set(analysis.root_cause_ranks)
    pending_calls = sorted(
        analysis.pending_calls, key=lambda m: causes.isdisjoint(m.absent + m.waiting)
    )
    waits = [line for pending in pending_calls for line in _waiting_lines(pending)]
    lines = [_headline(analysis), *_at_most(_MOST_WAITING_LINES, waits)]
    if unknown := [each.rank for each in snapshots if each.silence is Silence.NOT_ASKED]:
        lines.append(f"  {name(unknown)} could not be asked, as the job's store does not answer")
    lines += _places([snapshots[rank] for rank in sorted(causes)])
    return Finding(_at_most(MAX_LINES, lines), sorted(causes), analysis.reporter)


def name(ranks: Sequence[int]) -> str:
    """Returns text such as "rank 3" or "ranks 0-7, 9"."""
    parts, more = list[str](), len(ranks)
    for start, stop, step in to_runs(ranks):
        if sum(map(len, parts)) > _LIST_CHARACTERS:
            break
        members = range(start, stop, step)
        more -= len(members)
        if len(members) <= 4:
            parts += map(str, members)
        else:
            parts.append(f"{start}-{members[-1]}" + (f" in steps of {step}" if step > 1 else ""))
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(parts)}" + f" and {more} more" * bool(more)


def describe(wait: Wait, call: str | None = None) -> str:
    """Returns text such as 'all_reduce #12 (float32, 64) on group "dp"'."""
    if wait.call == CREATION:
        return f'{CREATION} of group "{wait.group}"'
    operation, bracket, details = (call or wait.call).partition(" (")
    number = f" #{wait.number}" if wait.number else ""
    return f'{operation}{number}{bracket}{details} on group "{wait.group}"'


def _headline(analysis: Analysis) -> str:
    by_silence = collections.defaultdict(list)
    for rank in analysis.late:
        by_silence[analysis.snapshots[rank].silence].append(rank)
    causes = [(ranks, _REASONS[silence]) for silence, ranks in by_silence.items()]
    causes.append((analysis.differing, ("it makes a different call", "they make different calls")))
    causes.append((analysis.cycle, ("it waits for itself", "they wait for each other")))
    sentences = []
    for ranks, reasons in causes:
        if len(ranks) == 1:
            who = analysis.snapshots[ranks[0]]
            where = f" ({who.host}, pid {who.pid})" if who.pid else ""
            sentences.append(f"Rank {ranks[0]}{where} is the cause: {reasons[0]}.")
        elif ranks:
            sentences.append(f"{name(ranks).capitalize()} are the cause: {reasons[1]}.")
    if sentences or any(each.silence is Silence.NOT_ASKED for each in analysis.snapshots):
        return " ".join(sentences) or "No rank on this host is the cause."
    return "No rank is missing, so the call is slow, or a device or a link has failed."


def _waiting_lines(pending: PendingCall) -> Iterator[str]:
    absent = f", for {name(pending.absent)}" if pending.absent else ""
    for call, ranks in pending.callers.items():
        verb = "wait" if len(ranks) > 1 else "waits"
        yield f"  {name(ranks)} {verb} in {describe(pending.wait, call)}{absent}"


def _places(causes: Sequence[Snapshot]) -> Iterator[str]:
    """Yields the stacks of `causes`, with those that are equal grouped together."""
    alike = collections.defaultdict(list)
    for each in causes:
        alike[bool(each.silence), tuple(each.stack[-_FRAMES:])].append(each.rank)
    for (is_silent, frames), ranks in alike.items():
        verbs = ("was", "were") if is_silent else ("is", "are")
        if frames:
            when = " up to 0.25 s earlier" if is_silent else ""
            yield f"  {name(ranks)} {verbs[len(ranks) > 1]} here{when}:"
        for file, line, function in frames:
            yield f'    File "{file}", line {line}, in {function}'


def _at_most(count: int, lines: list[str]) -> list[str]:
    if len(lines) <= count:
        return lines
    return [*lines[: count - 1], f"  ... and {len(lines) - count + 1} more lines"]
