"""Tests that a set-up step fails on every rank or on none."""

import json

import pytest

import accel
from accel.comm.members import Members
from accel.comm.negotiation import run_on_all_ranks

MEMBERS = Members(0, 3, None)


def gather_with(*others):
    """Returns a fake gather for rank 0. Each of `others` is a peer's [version, error, result]."""
    return lambda mine: json.loads(json.dumps([mine, *others]))


def fail(text):
    raise OSError(text)


def test_it_returns_every_ranks_result():
    gather = gather_with([accel.__version__, None, "b"], [accel.__version__, None, None])
    assert run_on_all_ranks(MEMBERS, gather, lambda: "a") == ["a", "b", None]


def test_it_names_every_rank_that_failed():
    gather = gather_with([accel.__version__, None, 1], [accel.__version__, "no memory", None])
    with pytest.raises(accel.PlatformError) as raised:
        run_on_all_ranks(MEMBERS, gather, lambda: fail("no driver"), accel.PlatformError)
    assert str(raised.value) == "rank 0: no driver; rank 2: no memory"
    assert raised.value.ranks == (0, 2)


def test_an_error_without_a_message_is_not_taken_for_success():
    fine = [accel.__version__, None, 1]
    with pytest.raises(accel.AccelError, match=r"rank 0: OSError\(' '\)"):
        run_on_all_ranks(MEMBERS, gather_with(fine, fine), lambda: fail(" "))


def test_a_long_error_keeps_both_ends_and_fits_a_message():
    fine = [accel.__version__, None, 1]
    with pytest.raises(accel.AccelError, match=r"^rank 0: first.*last$") as raised:
        run_on_all_ranks(MEMBERS, gather_with(fine, fine), lambda: fail(f"first{'😀' * 9999}last"))
    assert len(json.dumps(str(raised.value))) < 7000


def test_a_peer_on_the_first_release_is_named():
    offer = ["0.1.0", None, False, "a device", [None, 0, None, 0]]
    with pytest.raises(accel.AccelError, match=r"different versions: .*ranks 1, 2: accel 0\.1\.0"):
        run_on_all_ranks(MEMBERS, gather_with(offer, offer), lambda: 1)
