"""Tests when a napping thread goes back to its queue, on a simulated clock."""

from types import SimpleNamespace

import pytest

from accel.comm import naps


def alone(napping):
    assert napping.covers(64, is_alone=True)


def behind_another(napping):
    assert napping.covers(64, is_alone=False)


def alone_and_urgent(napping):
    alone(napping)
    napping.end()


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([], 1),
        ([alone], 2),
        ([alone] * 5, 6),
        ([behind_another] * 5, 1),
        ([alone, *[behind_another] * 5], 2),
        ([alone_and_urgent], 1),
    ],
)
def test_only_a_new_call_in_an_empty_queue_earns_another_nap(monkeypatch, events, expected):
    """Each of `events` happens at the very end of one nap."""
    napping, slept, due = naps.Naps(), [], iter(events)

    def wait(seconds):
        slept.append(seconds)
        if event := next(due, None):
            event(napping)

    monkeypatch.setattr(naps, "time", SimpleNamespace(monotonic=lambda: sum(slept)))
    napping._ended = SimpleNamespace(wait=wait, notify=lambda: None)
    assert not napping.covers(64, is_alone=True), "no thread is napping yet"
    assert napping.take()
    assert len(slept) == expected
