"""Real jobs stall, and the log, the timeout and `accel status` name the cause."""

import contextlib
import gc
import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import accel
from accel import cli
from accel.diagnosis import boards, observer, watcher
from support import cann, interpreted
from support.accelerators import NCCL, WITH_GPU, needs_gpu, needs_triton
from support.commands import ACCEL, ROOT
from support.namespaces import Network
from support.projects import until
from support.ranks import Ranks, gathered, on

pytestmark = pytest.mark.slow

SCRIPT = ROOT / "tests/support/stalling_rank.py"
LINE = SCRIPT.read_text().split("# the data loader")[0].count("\n") + 1
WHO = r"\(\S+, pid \d+\) is the cause"
REPORTS = {
    "asleep": [
        rf"Rank 3 {WHO}: it is in no collective\.\n",
        r'rank 1 waits in all_reduce #\d+ \(float32, 4096\) on group "dp", for rank 3\n',
        r'rank 0 waits in all_reduce #\d+ \(float32, 4096\) on group "tp", for rank 1\n',
        rf'rank 3 is here:\n(.*\n)*    File "{re.escape(str(SCRIPT))}", line {LINE}, in fetch\n',
    ],
    "skipped": [rf"Rank 2 {WHO}", r'ranks 0, 1, 3 wait in all_reduce .* "world", for rank 2\n'],
    "opposite_orders": [r"s\. Ranks 0, 1 are the cause: they wait for each other\.\n"],
    "unmatched_recv": [rf"Rank 3 {WHO}", r"rank 0 waits in recv \(tag 7\) .*, for rank 3\n"],
    "stopped": [rf"Rank 3 {WHO}: it is stopped\.\n"],
    "stopped_store": [rf"Rank 0 {WHO}: it is stopped\.\n"],
    "holds_the_gil": [rf"Rank 2 {WHO}: it holds the GIL"],
}
# NCCL blocks the host for neither of these.
ON_THE_CPU = {
    "unmatched_irecv": [rf"Rank 3 {WHO}", r"0 waits in recv \(tag 4\) .*1\n", r"1 waits in send"],
    "late_to_a_new_group": [
        rf"Rank 2 {WHO}",
        r'0 waits in the creation of group "pair", for rank 2',
    ],
}
DIFFERENT = [rf"Rank 1 {WHO}: it makes a different call\.\n", "rank 1 waits in barrier #"]


class Job:
    """Four ranks of the script. `hosts` has two network namespaces, or else they run here."""

    def __init__(self, folder, command, scenarios, hosts=None, seconds="2"):
        self.folder, self.log, self.processes = folder, folder / "log", []
        self.seconds = seconds
        variables = {"WORLD_SIZE": "4", "MASTER_PORT": str(accel.find_available_port())}
        variables |= {
            "MASTER_ADDR": hosts[0].address if hosts else "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "eth0" if hosts else "lo",
            "LOCAL_WORLD_SIZE": "2" if hosts else "4",
            "ACCEL_STALL_SECONDS": seconds,
        }
        *prefix, backend = command
        words = *prefix, sys.executable, str(SCRIPT), str(folder), backend, *scenarios
        with self.log.open("a") as log:
            for rank in range(4):
                own = {"RANK": str(rank), "LOCAL_RANK": str(rank % 2 if hosts else rank)}
                options = {"env": os.environ | variables | own, "stderr": log}
                start = (
                    hosts[rank // 2].start if hosts else lambda *w, **o: subprocess.Popen(w, **o)
                )
                self.processes.append(start(*words, **options))

    def expect(self, scenario, patterns):
        """Waits until one of the scenario's reports has all of `patterns`."""
        began = self.folder / f"{scenario}.began"

        def has_it():
            reports = self.log.read_text()[seen:].split(f"accel: stalled for {self.seconds} ")[1:]
            self._check_alive()
            return any(all(re.search(each, text) for each in patterns) for text in reports)

        until(lambda: self._check_alive() or began.exists(), 90)
        seen = len(self.log.read_text())
        until(has_it, 90)
        print(f"{scenario}: reported after {time.time() - began.stat().st_mtime:.1f} s")

    def _check_alive(self):
        assert [process.poll() for process in self.processes] == [None] * 4

    def release(self, scenario):
        (self.folder / scenario).touch()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        print(self.log.read_text())
        for scenario in REPORTS | ON_THE_CPU:
            self.release(scenario)
        for process in self.processes:
            process.kill()
            process.wait()


def status_of(job, capsys):
    """Returns the job's entry in `accel status --json`, or None. Other tests have jobs too."""
    capsys.readouterr()
    assert cli.main(["status", "--json"]) == 0
    pids = {process.pid for process in job.processes}
    jobs = json.loads(capsys.readouterr().out)["jobs"]
    return next((each for each in jobs if pids & {r["pid"] for r in each["ranks"]}), None)


@pytest.mark.parametrize("where", ["shm", "plain gloo", "two hosts"])
def test_each_kind_of_stall_is_reported_and_the_job_goes_on(tmp_path, where):
    reports = REPORTS | (ON_THE_CPU if where != "two hosts" else {})
    reports |= {"different_calls": DIFFERENT} if where == "plain gloo" else {}
    command = {"shm": ["init"], "plain gloo": [*ACCEL, "run", "--keep-backend", "gloo"]}
    with contextlib.ExitStack() as stack:
        hosts = where == "two hosts" and list(stack.enter_context(Network()).hosts.values())
        job = Job(tmp_path, command.get(where, [*ACCEL, "run", "gloo"]), reports, hosts)
        stack.enter_context(job)
        for scenario, patterns in reports.items():
            job.expect(scenario, patterns)
            if hosts and scenario == "asleep":
                status = hosts[0].start(*ACCEL, "status", "--json", stdout=subprocess.PIPE)
                (found,) = json.loads(status.communicate()[0])["jobs"]
                assert found["root_cause_ranks"] == [3]
                assert [each["waits_for"] for each in found["ranks"]] == [[1], [3], [3], []]
            job.release(scenario)
        if where != "plain gloo":
            assert [process.wait() for process in job.processes] == [0] * 4
        # Each stall has one report, but while the store is stopped each host has its own.
        # Count from the first scenario, as a busy machine may also stall the ranks' start.
        later = job.log.read_text().partition(f"line {LINE}, in fetch")[2]
        assert 1 + later.count("accel: stalled") - len(reports) in (0, bool(hosts))


@needs_gpu
def test_each_kind_of_stall_is_reported_on_plain_nccl(tmp_path, monkeypatch):
    for name, value in (WITH_GPU | {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}).items():
        monkeypatch.setenv(name, value)
    reports = REPORTS | {
        "another_unmatched_recv": [rf"Rank 3 {WHO}", r"0 waits in recv .*rank 3\n"]
    }
    reports["skipped_first"] = [
        rf"Rank 2 {WHO}",
        r'0, 1, 3 wait in all_reduce #1 .*"new", for rank 2',
    ]
    with Job(tmp_path, [*ACCEL, "run", "--keep-backend", "nccl"], reports) as job:
        for scenario, patterns in reports.items():
            job.expect(scenario, patterns)
            job.release(scenario)
        assert [process.wait(60) for process in job.processes] == [0] * 4


def test_stalls_are_reported_on_the_real_torch_npus_hccl(tmp_path, monkeypatch):
    for name, value in (cann.with_stubs(tmp_path) | {"TESTS_HCCL_FOLDER": str(tmp_path)}).items():
        monkeypatch.setenv(name, value)
    reports = {
        # Rank 2 has made as many calls on "dp" as on "tp", so their counters look alike.
        "asleep": [
            rf"Rank 3 {WHO}: it is in no collective\.\n",
            r'rank 1 waits in collective #2 on group "dp", for rank 3\n',
            r'rank 2 waits in collective #2 on group "tp", for rank 3\n',
            r'rank 0 waits in collective #2 on group "tp", for rank 1\n',
        ],
        "skipped_first": [rf"Rank 2 {WHO}", r'0, 1, 3 wait in collective #1 .*"new", for rank 2'],
        "late_to_a_new_group": ON_THE_CPU["late_to_a_new_group"],
        "unmatched_batch": [
            rf"Rank 3 {WHO}",
            r'0 waits in messages on group "world", for rank 3\n',
        ],
        "late_after_a_destroyed_group": [
            rf"Rank 3 {WHO}",
            r'rank 2 waits in collective #3 on group "tp", for rank 3\n',
            r'ranks 0, 1 wait in collective #8 on group "world", for ranks 2, 3\n',
        ],
    }
    with Job(tmp_path, [*ACCEL, "run", "--keep-backend", "hccl"], reports, seconds="4") as job:
        for scenario, patterns in reports.items():
            job.expect(scenario, patterns)
            job.release(scenario)
        assert [process.wait(60) for process in job.processes] == [0] * 4


def come_late_to_a_kernel(rank, log):
    """Rank 1 sleeps until a rank has written a report to `log`."""
    if not dist.is_initialized():
        interpreted.install()
        accel.init(timeout=60)
    x = torch.full((8,), rank + 1.0)
    assert accel.explain(x, codec="fp").reducer == "quick-reduce"
    accel.all_reduce(x, codec="fp").cpu()
    gathered(None)
    logging.getLogger("accel").addHandler(logging.FileHandler(log))
    if rank == 1:
        until(log.read_text, 90)
    assert accel.all_reduce(x, codec="fp").cpu().tolist() == [3] * 8
    until(lambda: not watcher._current._observe(False).waits, 90)


@needs_triton
@on(None, NCCL)
def test_a_wait_in_quick_reduces_kernel_is_reported(transport, tmp_path):
    with Ranks(2, transport, env={"ACCEL_STALL_SECONDS": "2"}, init=bool(transport)) as ranks:
        ranks.run(come_late_to_a_kernel, tmp_path / "log")
    wait = 'rank 0 waits in a kernel of quick-reduce on group "world", for rank 1'
    report = (tmp_path / "log").read_text()
    assert re.search(rf"Rank 1 {WHO}: it is in no collective\.\n  {wait}\n", report)


@needs_gpu
@pytest.mark.distributed(2, fresh=True)
@on("nccl")
def test_a_snapshot_does_not_spoil_another_threads_capture(rank):
    x, graph, snapshots = torch.ones(8), torch.cuda.CUDAGraph(), []
    watcher = threading.Thread(
        target=lambda: snapshots.append(observer.Observer(rank, 0).observe(in_detail=True))
    )
    dist.all_reduce(x)
    torch.cuda.synchronize()
    time.sleep(2 * rank)
    work = dist.all_reduce(torch.ones(8), async_op=True)  # on rank 0 it is pending throughout
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        x += 1
        watcher.start()
        watcher.join()
        graph.capture_end()
    work.wait()
    graph.replay()
    assert (len(snapshots), x.unique().tolist()) == (1, [3])


def test_status_shows_a_straggler_and_stopped_ranks_and_nothing_outlives_the_job(tmp_path, capsys):
    with Job(tmp_path, [*ACCEL, "run", "gloo"], ["straggler"], seconds="0") as job:
        # Other tests' processes would otherwise make every rank late.
        with contextlib.suppress(PermissionError):
            for process in job.processes:
                os.setpriority(os.PRIO_PROCESS, process.pid, -20)
        until((tmp_path / "warm").exists, 90)
        found = status_of(job, capsys)
        late = [each["late_seconds"] for each in found["ranks"]]
        assert late[2] > 2 * max(late[:2] + late[3:])
        assert [each["pid"] for each in found["ranks"]] == [p.pid for p in job.processes]

        for process in job.processes:
            process.send_signal(signal.SIGSTOP)
        found = status_of(job, capsys)
        assert [each["state"] for each in found["ranks"]] == ["stopped"] * 4
        assert cli.main(["status"]) == 0
        assert re.search(rf"\n2 +\S+ +{job.processes[2].pid} +stopped", capsys.readouterr().out)
        for process in job.processes:
            process.send_signal(signal.SIGCONT)

        job.release("straggler")
        assert [process.wait() for process in job.processes] == [0] * 4
        assert (status_of(job, capsys), job.log.read_text()) == (None, "")


def wait_in_a_chain(rank):
    """Rank 0 waits for rank 1, which waits for rank 2 in a group in which that is rank 1."""
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [1, 2])]
    accel.barrier()
    if rank < 2:
        accel.all_reduce(torch.ones(3), group=groups[rank])


@on("shm", "gloo")
def test_a_timeout_carries_the_report(transport):
    with Ranks(3, transport, env={"ACCEL_STALL_SECONDS": "0"}) as ranks:
        ranks.run(lambda rank: accel.init(timeout=5).rank)
        *errors, none = ranks.errors(wait_in_a_chain)
    assert none is None
    for error in errors:
        assert type(error) is accel.CollectiveTimeoutError
        assert (error.ranks, error.root_cause_ranks) == ((1,), (2,))
        assert re.search(rf"no longer be used\.\nRank 2 {WHO}", str(error))


def collect_warnings():
    records = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = records.append
    logging.getLogger("accel").addHandler(handler)
    return records


def wait_in_a_stateless_group(rank, port):
    """Rank 0 waits for rank 2, which waits for rank 1 in a group in which that is rank 1."""
    group = rank and accel.stateless_group("127.0.0.1", port, 2 - rank, 2)
    accel.barrier()
    records = collect_warnings()
    time.sleep(4 * (rank == 1))
    if group:
        accel.all_reduce(torch.ones(3), group=group)
    accel.barrier()
    return [record.getMessage() for record in records]


def test_a_wait_in_a_stateless_group_of_the_jobs_ranks_is_followed():
    with Ranks(3, env={"ACCEL_STALL_SECONDS": "2"}) as ranks:
        found = ranks.run(wait_in_a_stateless_group, port := accel.find_available_port())
    (report,) = (text for texts in found for text in texts)
    assert re.search(rf"s\. Rank 1 {WHO}", report)
    assert re.search(rf'rank 2 waits in all_reduce .* "127.0.0.1:{port}", for rank 1', report)


def be_late_with_a_listener(rank):
    """Rank 1 has a thread in a receive on each backend throughout, and is then late itself."""
    groups = dist.group.WORLD, dist.new_group(backend="gloo")
    accel.barrier()
    records = collect_warnings()
    listeners = [
        threading.Thread(target=group.recv([torch.ones(1)], srcRank=0, tag=0).wait)
        for group in groups * rank
    ]
    for listener in listeners:
        listener.start()
    for pause in (*[0.1] * 30, 4):
        time.sleep(pause * rank)
        accel.barrier()
    for group in groups * (1 - rank):
        dist.send(torch.ones(1), 1, group)
    for listener in listeners:
        listener.join()
    return [record.getMessage() for record in records]


def test_a_thread_that_listens_for_messages_is_no_stall():
    with Ranks(2, env={"ACCEL_STALL_SECONDS": "2"}) as ranks:
        (report,), none = ranks.run(be_late_with_a_listener)
    assert none == []
    assert re.search(rf"s\. Rank 1 {WHO}: it is in no collective", report)


@pytest.mark.distributed(2, fresh=True)
@on("shm")
def test_wrapping_messages_leaves_python_groups_and_odd_calls_as_they_were(rank):
    class Inheriting(dist.ProcessGroup):
        pass

    tensor, gloo = torch.full((2,), rank + 1.0), dist.new_group(backend="gloo")
    for name, rest in (("send", (0, 0)), ("recv", (0, 0)), ("recv_anysource", (0,))):
        with pytest.raises(RuntimeError, match="No backend type"):
            getattr(Inheriting(0, 1), name)([tensor], *rest)
    work = gloo.send((tensor,), dstRank=0, tag=3) if rank else dist.irecv(tensor, group=gloo, tag=3)
    assert work.wait(timeout=timedelta(seconds=60))
    assert (tensor.tolist(), rank or work._source_rank()) == ([2, 2], 1)
    assert dist.all_reduce(tensor, async_op=True).wait()
    assert tensor.tolist() == [4, 4]


def warnings_of_two_pauses(rank):
    records = collect_warnings()
    with accel.main_process_first():
        time.sleep(3 * (rank == 0))
    accel.barrier()
    counts = [len(records)]
    time.sleep(4 * (rank == 0))
    accel.barrier()
    return [*counts, len(records)]


def test_a_healthy_pause_costs_one_warning_and_main_process_first_none():
    with Ranks(3, env={"ACCEL_STALL_SECONDS": " 1.5 S"}) as ranks:
        assert sorted(ranks.run(warnings_of_two_pauses)) == [[0, 0], [0, 0], [0, 1]]


@pytest.mark.distributed(1, fresh=True)
@on("shm")
def test_a_finaliser_during_a_snapshot_does_not_crash_the_rank(rank):
    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            time.sleep(1e-3)

    def descend(depth):
        return descend(depth - 1) if depth else time.sleep(1e-5)

    def watch():
        for _ in range(1000):
            gc.collect(0)
            Garbage()
            stacks.append(observer.Observer(rank, 5).observe().stack)

    stacks, watcher = [], threading.Thread(target=watch)
    gc.set_threshold(100)
    watcher.start()
    while watcher.is_alive():
        descend(600)
        time.sleep(5e-4)
    assert (len(stacks), gc.get_threshold()[0]) == (1000, 100)


def boards_of(pid):
    paths = Path(f"/proc/{pid}/fd").iterdir()
    return [path for path in paths if boards._is_board(str(path))]


@pytest.mark.distributed(2, fresh=True)
@on("shm")
def test_the_board_is_private_and_a_fault_in_the_watcher_costs_nothing(rank, monkeypatch):
    (board,) = boards_of(os.getpid())
    assert board.stat().st_mode & 0o777 == 0o600
    if (child := os.fork()) == 0:
        os._exit(len(boards_of(os.getpid())))
    assert os.waitpid(child, 0)[1] == 0

    has_failed = threading.Event()
    monkeypatch.setattr(observer, "_stack", lambda: has_failed.set() or 1 / 0)
    assert has_failed.wait(60)
    assert accel.all_reduce(rank + 1) == 3
    dist.destroy_process_group()
    until(lambda: "accel-watcher" not in [each.name for each in threading.enumerate()], 90)
    assert boards_of(os.getpid()) == []


@pytest.mark.parametrize("value", ["soon", "-1", "1,5", "nan", "2 min"])
def test_a_bad_threshold_is_refused_before_anything_starts(value, monkeypatch, capsys):
    monkeypatch.setenv("ACCEL_STALL_SECONDS", value)
    with pytest.raises(accel.AccelError, match=r"ACCEL_STALL_SECONDS=.* a number of seconds"):
        accel.init()
    assert (dist.is_initialized(), cli.main(["run", "no-such-program"])) == (False, 1)
    assert "ACCEL_STALL_SECONDS" in capsys.readouterr().err
