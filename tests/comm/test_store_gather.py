"""Tests gathering a value from every rank through the group's store."""

import os

import pytest
import torch.distributed as dist

from accel.comm import store_gather
from accel.comm.members import Members
from support.ranks import on


@pytest.mark.distributed(4, init=False)
@on(None)
def test_groups_that_were_split_from_one_may_share_its_store(rank):
    siblings = [0, 1] if rank < 2 else [2, 3]
    store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]))
    assert (
        store_gather.gather(store, "meet", Members(rank % 2, 2, siblings), rank, 20)
        == [[0, 1], [0, 1], [2, 3], [2, 3]][rank]
    )
