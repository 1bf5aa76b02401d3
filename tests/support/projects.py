"""A project that has installed accel's wheel and runs tests of its own, under pytester."""

import textwrap
import time
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

PLUGIN = ("-p", "accel.testing.plugin")
IMPORTS = """\
import os, signal, sys, time, pathlib, pytest
mark = pytest.mark
"""


class Case(NamedTuple):
    #: "passed", "failure", "error" or "skipped".
    outcome: str
    message: str
    #: The failure, and then the captured output.
    text: str
    seconds: float
    properties: list


def read_junit(path):
    cases = {}
    for case in ElementTree.parse(path).iter("testcase"):
        verdict = next((e for e in case if e.tag in ("failure", "error", "skipped")), None)
        outcome, message = (
            ("passed", "") if verdict is None else (verdict.tag, verdict.get("message"))
        )
        properties = [(e.get("name"), e.get("value")) for e in case.iter("property")]
        text, name = "".join(case.itertext()), case.get("name", "").removeprefix("test_")
        cases[name] = Case(outcome, message, text, float(case.get("time")), properties)
    return cases


class Project:
    def __init__(self, pytester, programs, monkeypatch):
        self.path, self._pytester, self._python = pytester.path, pytester, programs / "python"
        monkeypatch.delenv("PYTHONPATH", raising=False)
        for name in ("PYTEST_XDIST_WORKER", "PYTEST_XDIST_WORKER_COUNT"):
            monkeypatch.delenv(name, raising=False)

    def write(self, source, name="test_it.py"):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(IMPORTS + textwrap.dedent(source))

    def command(self, *options):
        junit = ["--junitxml=junit.xml", "-o", "junit_logging=all", "-o", "junit_family=xunit1"]
        return [self._python, "-m", "pytest", f"--basetemp={self.path / 'tmp'}", *junit, *options]

    def run(self, *options, plugin=PLUGIN):
        """pytester's result, whose `cases` are the tests by name."""
        (junit := self.path / "junit.xml").unlink(missing_ok=True)
        result = self._pytester.run(*self.command(*plugin, *options), timeout=400)
        result.cases = read_junit(junit) if junit.exists() else {}
        return result

    def start(self, *options):
        log = (self.path / "log").open("w")
        with log:
            return self._pytester.popen(self.command(*PLUGIN, *options), stdout=log, stderr=log)

    def pids(self):
        """Of the processes that have left a file `pid-N`."""
        return [int(path.name[4:]) for path in self.path.glob("pid-*")]


def outcomes(result):
    return {name: case.outcome for name, case in result.cases.items()}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
