"""Collects what passed on which hardware, and writes it as Markdown that reads well as text."""

import collections
import datetime
import platform as python
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pytest

from accel import __version__, host, registry, settings, torch_build
from accel.problem import Problem, with_cure

from .trials import REDUCER

_WORDS = {"passed": "passed", "skipped": "skipped", "failed": "FAILED"}


def describe_machine() -> dict[str, str]:
    found = registry.current_platform()
    devices = collections.Counter(map(_describe_device, range(found.device_count())))
    facts = {
        "platform": found.name,
        "devices": "; ".join(f"{count} x {text}" for text, count in devices.items()),
        "backend": found.dist_backend,
        **found.details(),
        "processor": host.processor(),
        "system": python.platform(),
        "Python": python.python_version(),
        "torch": str(torch_build.version()),
        "accel": __version__,
        **settings.in_force(),
        "date": datetime.datetime.now(datetime.timezone.utc).strftime("%Y-%m-%d %H:%M UTC"),
    }
    for name in registry.names():
        if isinstance(reason := registry.unusable_reason(name), Problem):
            facts[f"not checked: {name}"] = with_cure(reason)
    return facts


def _describe_device(index: int) -> str:
    try:
        info = registry.current_platform().describe_device(index)
        memory = f"{info.memory / 2**30:.0f} GiB" if info.memory else None
        return ", ".join(dict.fromkeys(filter(None, [info.name, info.architecture, memory])))
    except Exception as error:  # a check will say more
        return f"a device that cannot be described ({error!r})"


@dataclass
class _Row:
    #: By the number of ranks.
    outcomes: dict[int, str] = field(default_factory=dict)
    reducers: dict[int, list[str]] = field(default_factory=dict)


class Report:
    """A pytest plugin. It also gives the checks their numbers of ranks."""

    def __init__(self, sizes: Sequence[int], facts: Mapping[str, str]) -> None:
        self._sizes, self._facts = sizes, facts
        self._places: dict[str, tuple[str, int]] = {}
        self._rows: dict[str, _Row] = {}
        #: By what was said, the checks that it was said of.
        self._reasons: dict[tuple[str, str], list[str]] = {}

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        mark = metafunc.definition.get_closest_marker("distributed")
        if mark is not None and "world_size" not in mark.kwargs:
            metafunc.fixturenames.append("world_size")
            metafunc.parametrize("world_size", self._sizes, ids="{}ranks".format)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        """So that all checks of one size follow each other, on one group."""
        items.sort(key=lambda item: _parameters(item).get("world_size", 0))

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            given = _parameters(item)
            size = given.pop("world_size", 1)
            area = item.path.stem.removeprefix("test_").replace("_", "-")
            words = item.name.partition("[")[0].removeprefix("test_").replace("_", " ")
            title = ", ".join([f"{area}: {words}", *map(str, given.values())])
            self._places[item.nodeid] = title, size
            self._rows.setdefault(title, _Row()).outcomes[size] = "not run"

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.passed and report.when != "call":
            return
        title, size = self._places[report.nodeid]
        row = self._rows[title]
        row.outcomes[size] = _WORDS[report.outcome]
        row.reducers[size] = [str(v) for name, v in report.user_properties if name == REDUCER]
        if not report.passed:
            is_skip = isinstance(report.longrepr, tuple)
            text = report.longrepr[2] if is_skip else report.longreprtext  # type: ignore[index]
            line = text.strip().partition("\n")[0].removeprefix("Skipped: ")
            self._reasons.setdefault((row.outcomes[size], line), []).append(title)

    def count(self) -> collections.Counter[str]:
        rows = self._rows.values()
        return collections.Counter(outcome for row in rows for outcome in row.outcomes.values())

    def text(self, has_passed: bool) -> str:
        tally = ", ".join(f"{n} {outcome.lower()}" for outcome, n in self.count().items())
        parts = [
            "# accel conformance report",
            _table([["Machine", ""], *map(list, self._facts.items())]),
            self._results(),
            *self._sharing(),
            "\n".join(self._notes()),
            f"**{'Passed' if has_passed else 'FAILED'} on {self._facts['platform']}**: {tally}.",
        ]
        return "\n\n".join(filter(None, parts)) + "\n"

    def _results(self) -> str:
        sizes = sorted({size for row in self._rows.values() for size in row.outcomes})
        lines = [["Check", *(f"{n} rank{'s' * (n > 1)}" for n in sizes), "Reducers"]]
        for title, row in sorted(self._rows.items(), key=lambda row: "platform:" not in row[0]):
            lines.append([title, *(row.outcomes.get(n, "") for n in sizes), _reducers(row)])
        return _table(lines)

    def _sharing(self) -> list[str]:
        found = registry.current_platform()
        beyond = [str(size) for size in self._sizes if size > found.device_count()]
        if not beyond or found is registry.get_platform("cpu"):
            return []
        return [f"From {beyond[0]} ranks up, ranks shared devices."]

    def _notes(self) -> list[str]:
        notes = []
        for (outcome, line), titles in self._reasons.items():
            first, *others = dict.fromkeys(titles)
            more = f" and {len(others)} more" if others else ""
            notes.append(f'- {outcome} ("{first}"{more}): {line}')
        return notes


def _parameters(item: pytest.Item) -> dict[str, Any]:
    return dict(getattr(getattr(item, "callspec", None), "params", {}))


def _reducers(row: _Row) -> str:
    """Once, unless they differ with the number of ranks."""
    by_size = {size: ", ".join(names) for size, names in row.reducers.items() if names}
    if len(set(by_size.values())) <= 1:
        return next(iter(by_size.values()), "")
    return "; ".join(f"{size}: {names}" for size, names in by_size.items())


def _table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[" ".join(str(cell).split()).replace("|", "\\|") for cell in row] for row in rows]
    # The last column is left ragged: one long entry would widen every line.
    widths = [*(max(map(len, column)) for column in list(zip(*cells, strict=True))[:-1]), 3]
    cells.insert(1, ["-" * width for width in widths])
    padded = (map(str.ljust, row, widths) for row in cells)
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)
