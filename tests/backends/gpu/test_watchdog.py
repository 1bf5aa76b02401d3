"""Tests the watchdog's report of a kernel that gave up on a peer."""

from unittest import mock

import pytest

import accel
from accel.backends.gpu.ipc.watchdog import Watchdog
from accel.comm.communicator import Communicator
from accel.comm.faults import Fault
from accel.comm.members import Members


@pytest.mark.parametrize("cpu_failed_first", [False, True])
def test_results_filled_with_nan_are_logged_once(cpu_failed_first, caplog):
    comm = Communicator(None)
    config = mock.Mock(comm=comm, members=Members(0, 2, None), timeout=lambda: 60.0)
    status = mock.Mock(failure=lambda: (Fault.LOST, [1]))
    if cpu_failed_first:
        comm.fail(accel.PeerLostError("seen on the CPU", [1]))
    watchdog = Watchdog(config, status, [], "quick-reduce")
    watchdog.end_self_test()
    watchdog.stop()
    watchdog.report()
    assert caplog.text.count("filled the results of quick-reduce with NaN") == 1
    with pytest.raises(accel.PeerLostError) as raised:
        comm.check_failure()
    assert raised.value.ranks == (1,)
