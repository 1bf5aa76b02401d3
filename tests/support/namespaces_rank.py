"""The script that torchrun runs on each rank for test_namespaces.py.

Usage: namespaces_rank.py FOLDER NUMEL [DTYPE ...]

The ranks and the test communicate through files in FOLDER. A rank reports a digest of its results.
Then, for each DTYPE, it runs one all-reduce whose traffic the test measures. Finally it all-reduces
NUMEL elements in a loop until the test causes a failure, and reports the error.
"""

import hashlib
import json
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import accel
from accel.testing.conformance import reference

#: The timeout, in seconds, of the group in which the failure happens.
TIMEOUT = 6
DTYPES = ("float32", "bfloat16")
#: The size of the tensor whose network traffic the test measures.
MEASURED_BYTES = 16 << 20


def digest_of_everything(rank):
    """Runs each collective, and returns a SHA-256 digest of this rank's results.

    The SUM all-reduce is also checked against the reference.
    """
    size, digest = dist.get_world_size(), hashlib.sha256()
    for dtype in DTYPES:
        for rows in (3, 80_000):
            values = reference.random_tensors(rows, size, size * rows, getattr(torch, dtype))
            total = values[rank].clone()
            dist.all_reduce(total)
            reference.assert_same_bits(total, reference.reduce(values))
            for result in (
                total,
                accel.all_reduce(values[rank], "mean"),
                accel.reduce_scatter(values[rank]),
                accel.all_gather(values[rank][:rows]),
                accel.broadcast_(values[rank], group_src=size - 1),
            ):
                digest.update(reference.raw(result))
    return digest.hexdigest()


def report(name, value):
    """Sends `value` to the test as JSON. The rename keeps the test from reading half a file."""
    draft = folder / f"draft.{rank}"
    draft.write_text(json.dumps(value))
    draft.rename(folder / f"{name}.{rank}")


def await_go(name):
    """Blocks until the test creates the file `name`."""
    while not (folder / name).exists():
        time.sleep(0.02)


if __name__ == "__main__":
    folder, rank = Path(sys.argv[1]), accel.init(timeout=120).rank
    hasty = dist.new_group(timeout=timedelta(seconds=TIMEOUT))
    report("bits", [str(accel.explain(1)), digest_of_everything(rank)])
    for dtype in sys.argv[3:]:
        tensor = torch.ones(MEASURED_BYTES, dtype=torch.uint8).view(getattr(torch, dtype))
        await_go(dtype)
        accel.all_reduce_(tensor)
        report(dtype, None)

    tensor = torch.zeros(int(sys.argv[2]))
    accel.barrier()
    accel.all_reduce_(tensor, group=hasty)
    report("looping", None)
    try:
        while True:
            accel.all_reduce_(tensor, group=hasty)
    except accel.AccelError as error:
        report("failure", [type(error).__name__, error.ranks, time.monotonic()])
    await_go("the end")
