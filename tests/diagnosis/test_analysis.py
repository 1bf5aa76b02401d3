"""The analysis, the report and the exchange through the store, on made-up snapshots."""

import contextlib
import functools
import json
import queue
import random
import socket
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from accel.base import c10d_records
from accel.base.store_socket import StoreSocket
from accel.comm.recorder import Recorder
from accel.comm.signature import BARRIER
from accel.diagnosis import snapshots as formats
from accel.diagnosis.analysis import analyse, late_seconds
from accel.diagnosis.boards import Job
from accel.diagnosis.exchange import Exchange
from accel.diagnosis.observer import Observer
from accel.diagnosis.report import finding_of
from accel.diagnosis.snapshots import Silence, Snapshot, Wait, from_runs, to_runs
from support.stalls import CountingStore, mesh, one_round


@given(st.sets(st.integers(0, 40)))
def test_runs_hold_exactly_their_ranks(ranks):
    assert from_runs(to_runs(ranks)) == sorted(ranks)


def receiving(peers):
    """Returns snapshots in which each rank waits for a message from its peer, or for nothing."""
    waits = [[Wait("0", 0, "recv", "g", to_runs([p]), 0, 9)] if p >= 0 else [] for p in peers]
    return [Snapshot(rank, "h", 1, {}, each, [], {}) for rank, each in enumerate(waits)]


@pytest.mark.parametrize("seed", range(50))
def test_the_causes_are_the_ends_and_the_cycles_of_random_chains(seed):
    draw = random.Random(seed)
    peers = [draw.randrange(-2, 9) for _ in range(9)]
    right = set()
    for rank in (rank for rank in range(9) if peers[rank] >= 0):
        path = [rank]
        while peers[path[-1]] >= 0 and peers[path[-1]] not in path:
            path.append(peers[path[-1]])
        right |= {path[-1]} if peers[path[-1]] < 0 else {*path[path.index(peers[path[-1]]) :]}
    assert analyse(receiving(peers)).root_cause_ranks == sorted(right)


def test_a_call_that_has_only_just_begun_is_no_wait():
    first, second, third = receiving([1, 2, -1])
    second = second._replace(waits=[second.waits[0]._replace(seconds=0)])
    assert analyse([first, second, third]).root_cause_ranks == [1]


def test_a_wait_that_has_had_its_report_does_not_hide_a_later_one():
    listener, stalled, late = receiving([1, 2, -1])
    stalled = stalled._replace(waits=[stalled.waits[0]._replace(since=5)])
    assert analyse([listener, stalled, late]).reporter == 0
    listener = listener._replace(waits=[listener.waits[0]._replace(is_quiet=True)])
    assert analyse([listener, stalled, late]).reporter == 1


@pytest.mark.parametrize("use_libuv", [True, False])
def test_the_socket_speaks_with_both_of_torchs_servers(use_libuv):
    server = rendezvous_server(use_libuv)
    with contextlib.closing(StoreSocket(("127.0.0.1", server.port), 60)) as store:
        assert {tuple(each.root_cause_ranks) for each in one_round(store, 304)} == {(5,)}
        assert (store.add("/n", -3), server.add("n", 1), store.check(["/n", "/m"])) == (
            -3,
            -2,
            False,
        )
        del server
        with pytest.raises(ConnectionError):
            store.add("/n", 0)


def rendezvous_server(use_libuv):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    options = {"master_listen_fd": listener.detach(), "use_libuv": use_libuv}
    return dist.TCPStore("127.0.0.1", port, is_master=True, **options)


def test_a_rank_that_could_not_be_asked_is_not_blamed():
    snapshots = [*receiving([1, -1])[:1], Snapshot.silent(1, Silence.NOT_ASKED)]
    lines, causes, _ = finding_of(analyse(snapshots))
    assert (causes, "store does not answer" in lines[-1]) == ([], True)


def test_a_devices_call_behind_a_pending_one_has_not_been_reached(monkeypatch):
    """Both hosts have enqueued both calls, in opposite orders, as they can on NCCL."""
    groups = {name: c10d_records.Group(0, name, name, [0, 1], False) for name in "ab"}
    monkeypatch.setattr(c10d_records, "groups", lambda: groups)
    monkeypatch.setattr(c10d_records, "progress", lambda: {("nccl", n): (1, -1) for n in (0, 1)})
    common = {"recorder": "nccl", "profiling_name": "nccl:all_reduce", "collective_seq_id": 1}
    common |= {"retired": False, "is_p2p": False, "time_created_ns": 0, "input_dtypes": []}
    entries = [common | {"pg_id": n, "process_group": [name]} for n, name in enumerate("ab")]
    monkeypatch.setattr(c10d_records, "entries", lambda: entries.reverse() or entries)
    observers = [Observer(rank, 60) for rank in range(2)]
    assert [each.observe().waits for each in observers] == [[], []]
    time.sleep(0.6)
    assert analyse([each.observe(in_detail=True) for each in observers]).cycle == [0, 1]


def test_nor_has_one_behind_a_kernel_that_waits(monkeypatch):
    """Rank 0 has enqueued a quick-reduce and then a call on NCCL, and rank 1 the other way."""
    group, recorder = c10d_records.Group(7, "0", "world", [0, 1], False), Recorder()
    entry = {"recorder": "nccl", "profiling_name": "nccl:all_reduce", "collective_seq_id": 1}
    entry |= {"retired": False, "is_p2p": False, "time_created_ns": 0, "input_dtypes": []}
    monkeypatch.setattr(c10d_records, "groups", lambda: {"0": group})
    monkeypatch.setattr(c10d_records, "progress", lambda: {("nccl", 0): (1, -1)})
    monkeypatch.setattr(
        c10d_records, "entries", lambda: [entry | {"pg_id": 0, "process_group": "0"}]
    )
    monkeypatch.setattr("accel.diagnosis.observer.communicators", {7: mock.Mock(recorder=recorder)})
    # On rank 1, this is a wait for itself, which does not count.
    recorder.kernels["quick-reduce"] = lambda: (123, [1])
    observers = [Observer(rank, 60) for rank in range(2)]
    assert [len(each.observe().waits) for each in observers] == [1, 0]
    time.sleep(0.6)
    assert analyse([each.observe(in_detail=True) for each in observers]).cycle == [0, 1]


@pytest.mark.parametrize("is_recorded", [False, True])
def test_a_call_that_blocks_the_host_to_connect_is_a_wait(monkeypatch, is_recorded):
    """NCCL does so before it enqueues the call, and for a group's first before it records it."""
    blocking = mock.Mock(dist.ProcessGroup)
    gate = queue.SimpleQueue()
    # Looking the method up blocks, and like NCCL's own wait it does so in no Python frame.
    type(blocking).allreduce = property(functools.partial(next, iter(gate.get, ...)))
    group = c10d_records.Group(id(blocking), "0", "world", [0, 1], False, "nccl")
    entry = {"recorder": "nccl", "profiling_name": "nccl:all_reduce", "collective_seq_id": 1}
    entry |= {"retired": False, "is_p2p": False, "time_created_ns": 0, "input_dtypes": []}
    entries = [entry | {"pg_id": 0, "process_group": ["0"]}] * is_recorded
    monkeypatch.setattr(c10d_records, "groups", lambda: {"0": group})
    monkeypatch.setattr(c10d_records, "progress", dict)
    monkeypatch.setattr(c10d_records, "entries", lambda: entries)
    thread = threading.Thread(target=lambda: dist.all_reduce(torch.ones(1), group=blocking))
    thread.start()
    observer, waits = Observer(0, 0), []
    while not waits and thread.is_alive():
        time.sleep(0.1)
        waits = (snapshot := observer.observe()).waits
    gate.put(lambda *arguments: None)
    thread.join()
    found = analyse([snapshot, Snapshot(1, "h", 1, {}, [], [], {})])
    assert ([wait[:3] for wait in waits], found.late) == ([("0/nccl", 1, "all_reduce")], [1])
    assert observer.observe().waits == []


def test_a_hang_is_seen_after_gloos_calls_have_finished_out_of_order(monkeypatch):
    progress, entries = {("fr", 99): (3, 2)}, []
    group = c10d_records.Group(0, "0", "world", [0, 1], False)
    monkeypatch.setattr(c10d_records, "groups", lambda: {"0": group})
    monkeypatch.setattr(c10d_records, "progress", lambda: progress)
    monkeypatch.setattr(c10d_records, "entries", lambda: entries)
    observer = Observer(0, 0)

    def waits():
        observer.observe()
        time.sleep(0.6)
        return [wait.number for wait in observer.observe().waits]

    assert waits() == []
    progress["fr", 99] = 4, 2
    entry = {"recorder": "fr", "profiling_name": "gloo:barrier", "collective_seq_id": 4}
    entries.append(entry | {"retired": False, "pg_id": 99, "process_group": ["0"]})
    assert waits() == [4]


def test_lateness_counts_only_the_calls_that_all_ranks_remember():
    starts = (5, [0, 100, 200]), (6, [130, 200, 999]), (4, [7, 7, 100, 240])
    snapshots = [Snapshot(r, "h", 1, {}, [], [], {"0": each}) for r, each in enumerate(starts)]
    assert late_seconds(snapshots) == [0, 30e-6, 40e-6]


def test_the_ring_keeps_the_last_calls():
    recorder = Recorder()
    for _ in range(1000):
        recorder.begin()
        recorder.end()
    assert recorder.running() is None
    recorder.begin()
    recorder.name(BARRIER)
    assert recorder.running()[:2] == (1001, BARRIER)
    assert [record.number for record in recorder.last()][-200:] == list(range(802, 1002))


@pytest.mark.parametrize("late", [[517], list(range(3, 1024, 17))])
def test_1024_ranks_give_a_short_report(late):
    lines, causes, _ = finding_of(analyse(mesh(1024, late)))
    assert (causes, len(lines) <= 40, max(map(len, lines)) < 250) == (late, True, True)


def test_the_stores_traffic_grows_with_the_ranks():
    per_rank = []
    for size in (128, 1024):
        store = CountingStore(dist.HashStore())
        assert {tuple(each.root_cause_ranks) for each in one_round(store, size)} == {(5,)}
        per_rank.append((store.requests / size, store.bytes / size))
    assert per_rank[1][0] <= per_rank[0][0]
    assert per_rank[1][1] <= 1.1 * per_rank[0][1]  # the ranks' numbers have more digits


def test_whatever_is_in_the_store_gives_plain_text_or_no_answer():
    store, good = dist.HashStore(), receiving([1, -1])
    link = Exchange(store, Job("job", 2, None, False))
    link.answer(1, good[0], {})
    link.answer(1, good[1]._replace(host="a\x1b[2J\nb", stack=[("\r\u202e", 1, "f")]), {})
    text = "\n".join(finding_of(analyse(link.answers(1))).lines)
    assert r"Rank 1 (a\x1b[2J\nb, pid 1)" in text
    assert r'File "\r\u202e"' in text

    huge = good[1]._replace(waits=[Wait("0", 1, "c", "g", ((0, 10**12, 1),))])
    for junk in ("", "{", "[" * 10**5, "[1, 2, 3]", json.dumps([1, huge, []])):
        store.set("accel/diagnosis/job/ranks/1", junk)
        assert [each.silence for each in link.answers(1)] == [None, Silence.NO_ANSWER]


def test_a_snapshot_is_bounded():
    waits = [Wait(str(n), 1, "c", "g", ((0, 2, 1),)) for n in range(5000)]
    large = Snapshot(0, "h", 1, {wait.lane * 9: 1 for wait in waits}, waits, [], {})
    assert len(json.dumps(large.shortened())) < formats.MAX_BYTES
    assert large.shortened().waits == waits[:4]
