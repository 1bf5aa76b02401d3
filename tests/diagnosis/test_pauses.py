"""Ranks that are stopped or cannot get the GIL for a while neither invent nor lose a report."""

import ctypes
import logging
import subprocess
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import accel
from accel.diagnosis import boards, watcher
from accel.diagnosis.exchange import Exchange
from accel.diagnosis.responder import Responder
from support.projects import until
from support.ranks import Ranks
from support.stalls import mesh

pytestmark = pytest.mark.slow

TWO_SECONDS = {"ACCEL_STALL_SECONDS": "2"}
# Longer than the wait for a finding, and than the age at which a wait counts as reported.
LONG_PAUSE = 7


def notices():
    return {each.snapshot.rank: each for each in boards.read_all(watcher._current.job).values()}


def waiting_ranks():
    return sorted(rank for rank, notice in notices().items() if notice.snapshot.waits)


def join(rank, log, uses_the_store):
    if uses_the_store:
        # As on hosts of their own, the ranks then learn of each other only through the store.
        watcher._local_world_size = lambda: None
        boards.ask_all = lambda job: [notices()[rank]]
    accel.init(timeout=70)
    accel.all_reduce(torch.ones(3))
    until(lambda: not waiting_ranks() and not watcher._current._due)
    logging.getLogger("accel").addHandler(logging.FileHandler(log))


def after_first_call(owner, name, action):
    function = getattr(owner, name)

    def once(*arguments):
        setattr(owner, name, function)
        result = function(*arguments)
        action()
        return result

    setattr(owner, name, once)


def end_a_wait_and_hold_the_gil(rank, step, reached):
    """Rank 0's inquiry gets no further than `step` until its wait and a pause have ended."""
    has_resumed = threading.Event()
    if rank == 0:
        after_first_call(watcher._current, step, lambda: reached.touch() or has_resumed.wait())
    else:
        until(reached.exists)
    accel.all_reduce(torch.ones(3))
    if rank == 0:
        # The lock makes the watcher's thread the last to run again.
        with watcher._current._observing:
            ctypes.PyDLL(None).sleep(2)
            has_resumed.set()
            time.sleep(0.3)
        watcher._current._inquiry.join()


@pytest.mark.parametrize("step", ["_diagnose", "_finding_for"])
def test_a_wait_that_ended_before_a_pause_is_not_reported(tmp_path, step):
    with Ranks(2, env=TWO_SECONDS, init=False) as ranks:
        ranks.run(join, tmp_path / "log", False)
        ranks.run(end_a_wait_and_hold_the_gil, step, tmp_path / "reached")
    assert (tmp_path / "log").read_text() == ""


def pause_a_stalled_job(rank, pids, moment, log):
    """Rank 2 is late until there is a report."""

    def suspend_all():
        until(lambda: waiting_ranks() == [0, 1])
        script = f'kill -STOP "$@"; sleep {LONG_PAUSE}; kill -CONT "$@"'
        subprocess.run(["sh", "-c", script, "sh", *map(str, pids)], check=True)

    def hold_the_gil():
        until(lambda: notices()[1].finding)
        ctypes.PyDLL(None).sleep(LONG_PAUSE)

    if rank == 2:
        until(log.read_text)
        time.sleep(1)  # for a second report, if there is one
    elif rank == 1:
        until(lambda: 0 in waiting_ranks())  # so that rank 0 is the one to report
    elif moment == "before":
        threading.Thread(target=suspend_all).start()
    elif moment == "during":
        after_first_call(boards, "ask_all", suspend_all)
    elif moment == "collecting":
        after_first_call(Exchange, "ask", lambda: ctypes.PyDLL(None).sleep(LONG_PAUSE + 2))
    else:
        after_first_call(watcher._current, "_diagnose", hold_the_gil)
    return accel.all_reduce(torch.tensor(rank)).item()


@pytest.mark.parametrize(
    ("moment", "uses_the_store"),
    [("before", False), ("before", True), ("during", False), ("during", True), ("alone", False)],
)
def test_a_pause_around_the_diagnosis_leaves_one_true_report(tmp_path, moment, uses_the_store):
    log = tmp_path / "log"
    with Ranks(3, env=TWO_SECONDS, init=False) as ranks:
        ranks.run(join, log, uses_the_store)
        assert ranks.run(pause_a_stalled_job, ranks.pids, moment, log) == [3] * 3
    (headline,) = (line for line in log.read_text().splitlines() if "accel: stalled" in line)
    assert headline.endswith(f"pid {ranks.pids[2]}) is the cause: it is in no collective.")
    assert headline.count("the cause") == 1


def test_a_pause_of_the_rank_that_collects_the_answers_is_not_blamed_on_the_store(tmp_path):
    log = tmp_path / "log"
    with Ranks(3, env=TWO_SECONDS, init=False) as ranks:
        ranks.run(join, log, True)
        assert ranks.run(pause_a_stalled_job, ranks.pids, "collecting", log) == [3] * 3
    assert f"pid {ranks.pids[0]}) is the cause: it holds the GIL" in log.read_text()
    assert f"pid {ranks.pids[2]}) is the cause: it is in no collective." in log.read_text()
    assert "store" not in log.read_text()


def test_a_finding_that_comes_after_the_second_question_still_counts():
    store, job, snapshots = dist.HashStore(), boards.Job("job", 8, None, False), mesh(8, [])
    slow_collector, link = Exchange(store, job), Exchange(store, job)
    link.conclude = mock.Mock()  # the second question never gets its finding
    slow_collector.ask(1)
    responder = Responder(job, 1, lambda in_detail: snapshots[1])
    future = responder.request(0)
    (thread := threading.Thread(target=responder._respond, args=(link,))).start()
    try:
        until(lambda: slow_collector.question() == 2)
        slow_collector.conclude(1, [])
        assert future.result(30) == slow_collector.finding(1)
    finally:
        responder.stop()
        thread.join()
