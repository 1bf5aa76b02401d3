"""Defines what a rank tells others about itself, and reads that from JSON that anyone may write."""

import enum
import json
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

#: A snapshot that is longer as JSON is neither sent nor read.
MAX_BYTES = 64 << 10
MAX_LINES = 40
_MAX_TEXT = 300
#: The `Wait.call` of a rank in `init_process_group` or `new_group`.
CREATION = "the creation"

#: Ranks as (start, stop, step) triples, so that a large group's description stays small.
Runs: TypeAlias = tuple[tuple[int, int, int], ...]


class Silence(str, enum.Enum):
    """Why a rank has not described itself."""

    STOPPED = "stopped"
    HOLDS_GIL = "holding the GIL"
    GONE = "gone"
    NO_ANSWER = "not answering"
    #: It is on another host, and the store cannot be reached.
    NOT_ASKED = "unknown"


class Wait(NamedTuple):
    """A call that a rank has entered and not finished."""

    #: Names a sequence of numbered calls: those of one group on one backend.
    lane: str
    #: 0 for a send or a recv, which has none.
    number: int
    call: str
    group: str
    #: The group's members, or the peers of a send or a recv.
    ranks: Runs
    #: When the rank first noticed it, from `time.time`, and for how many seconds since.
    since: float = 0.0
    seconds: float = 0.0
    #: Whether it needs no report, as it is meant to be long or has had one.
    is_quiet: bool = False


class Finding(NamedTuple):
    """The result of a diagnosis."""

    lines: list[str]
    root_cause_ranks: list[int]
    #: The one rank that logs it.
    reporter: int


class Snapshot(NamedTuple):
    rank: int
    host: str
    pid: int
    #: The number of the last call that the rank has entered, by lane.
    reached: dict[str, int]
    waits: list[Wait]
    #: The main thread's (file, line, function), innermost last. None of it is source text.
    stack: list[tuple[str, int, str]]
    #: By lane, the number of a recent call, and the microsecond at which it and each later began.
    starts: dict[str, tuple[int, list[int]]]
    #: If set, everything else is from before the rank fell silent.
    silence: Silence | None = None

    @classmethod
    def silent(cls, rank: int, silence: Silence, host: str = "", pid: int = 0) -> "Snapshot":
        return cls(rank, host, pid, {}, [], [], {}, silence)

    def shortened(self) -> "Snapshot":
        """Returns a snapshot whose JSON takes at most three quarters of MAX_BYTES."""
        short = self._replace(starts={}, waits=self.waits[:4])
        choices = self, self._replace(starts={}), short, short._replace(reached={})
        fitting = (each for each in choices if len(json.dumps(each)) <= MAX_BYTES * 3 // 4)
        return next(fitting, self.silent(self.rank, Silence.NO_ANSWER, self.host, self.pid))


def parse_snapshot(fields: Any, size: int) -> Snapshot:
    """Reads a snapshot from decoded JSON. Raises one of MALFORMED if it is not one."""
    rank, host, pid, reached, waits, stack, starts, silence = fields
    return Snapshot(
        range(size).index(rank),
        printable(host),
        int(pid),
        {printable(lane): int(number) for lane, number in reached.items()},
        [_parse_wait(wait, size) for wait in waits],
        [(printable(file), int(line), printable(name)) for file, line, name in stack],
        {printable(lane): (int(n), list(map(int, times))) for lane, (n, times) in starts.items()},
        None if silence is None else Silence(silence),
    )


def _parse_wait(fields: Any, size: int) -> Wait:
    lane, number, call, group, runs, since, seconds, is_quiet = fields
    ranks = tuple((int(start), int(stop), int(step)) for start, stop, step in runs)
    are_ranks = all(0 <= start < stop <= size and step > 0 for start, stop, step in ranks)
    if not are_ranks or sum(len(range(*run)) for run in ranks) > size:
        raise ValueError("not ranks of this job")
    if not math.isfinite(since + seconds):
        raise ValueError("not a time")
    texts = printable(call), printable(group)
    return Wait(printable(lane), int(number), *texts, ranks, since, seconds, bool(is_quiet))


def parse_finding(fields: Any, size: int) -> Finding:
    lines, roots, reporter = fields
    ranks = [range(size).index(rank) for rank in roots]
    return Finding([printable(line, 1000) for line in lines[:MAX_LINES]], ranks, int(reporter))


MALFORMED = ValueError, TypeError, AttributeError, LookupError, OverflowError, RecursionError


def printable(text: object, most: int = _MAX_TEXT) -> str:
    """Cuts another process's text short, and escapes whatever could control a terminal."""
    short = str(text)[:most]
    if short.isprintable():
        return short
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in short)


def to_runs(ranks: Iterable[int]) -> Runs:
    runs: list[tuple[int, int, int]] = []
    for rank in sorted(ranks):
        if runs:
            start, stop, step = runs[-1]
            if stop == start + 1 or rank == stop - 1 + step:
                runs[-1] = start, rank + 1, rank + 1 - stop
                continue
        runs.append((rank, rank + 1, 1))
    return tuple(runs)


def from_runs(runs: Sequence[tuple[int, int, int]]) -> list[int]:
    return [rank for run in runs for rank in range(*run)]
