"""Lets the ranks tell each other a little about a call, so that all go on or all raise."""

import json
from typing import Any

import torch

from ..comm.communicator import Communicator
from ..errors import CollectiveMismatchError
from . import api

# An unusual size, so that any other collective is a mismatch and not a report.
_BYTES = 509
_LONGEST_ERROR = 380


def gather(comm: Communicator, call: str, report: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns every rank's `report`, which must be short JSON. It travels on the CPU."""
    report = report | {"call": call}
    if comm.size == 1:
        return [report]
    text = json.dumps(report).encode().ljust(_BYTES)
    mine = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    rows = api.all_gather(mine, group=comm.group).view(comm.size, -1).numpy()
    return [json.loads(row.tobytes()) for row in rows]


def of_error(error: BaseException) -> dict[str, Any]:
    text = f"{type(error).__name__}: {error}"[:_LONGEST_ERROR]
    while len(json.dumps(text)) > _LONGEST_ERROR:
        text = text[:-20]
    return {"error": text}


def check(comm: Communicator, reports: list[dict[str, Any]], call: str, *keys: str) -> None:
    """Raises on every rank if any has reported an error, or if they differ in any of `keys`.

    A rank that lacks a key agrees with any value.
    """
    errors = [
        each.get("error") and f"{each['call']} failed with {each['error']!r}" for each in reports
    ]
    comm.members().raise_problems(errors, CollectiveMismatchError)
    for key in ("call", *keys):
        texts = [str(each[key]) if key in each else None for each in reports]
        if len(given := {*filter(None, texts)}) > 1:
            usual = max(sorted(given), key=texts.count)
            odd = [rank for rank, text in enumerate(texts) if text not in (None, usual)]
            message = f"the ranks differ in {call}'s {key}: {comm.members().summarise(texts)}"
            raise comm.members().error(CollectiveMismatchError, message, odd)
