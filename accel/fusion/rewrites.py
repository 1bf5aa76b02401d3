"""What the pass has rewritten, and how each rewrite has run.

A rewrite is noted among Inductor's counters, which its caches store and restore.
"""

import collections
import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch.fx import Graph

from ..base import torch_internals
from ..base.fusion_stats import runs

_PREFIX = "accel fusion "


class Rewrite(NamedTuple):
    fusion: str
    description: str
    #: The numbers of rows with which it has run a fused kernel, and those with which it fell back.
    fused: list[int]
    fell_back: list[int]

    def __str__(self) -> str:
        ways = ("fused kernel", self.fused), ("fell back", self.fell_back)
        found = [f"{way} at {', '.join(map(str, rows))} rows" for way, rows in ways if rows]
        return f"{self.fusion} of {self.description}: {'; '.join(found) or 'not run yet'}"


def name_of(graph: Graph) -> str:
    """The same in any process that compiles it."""
    shapes = [node.meta.get("val") for node in graph.find_nodes(op="placeholder")]
    return hashlib.blake2b(f"{graph} {shapes}".encode(), digest_size=6).hexdigest()


def note(fusion: str, description: str, site: str) -> None:
    torch_internals.inductor_counters()[_PREFIX + json.dumps([fusion, description, site])] += 1


def noted() -> collections.Counter[str]:
    """So far, in this process."""
    counters: Mapping[str, int] = torch_internals.inductor_counters()
    return collections.Counter({key: n for key, n in counters.items() if key.startswith(_PREFIX)})


def read(notes: Iterable[str]) -> list[Rewrite]:
    found = []
    for key in notes:
        fusion, description, site = json.loads(key.removeprefix(_PREFIX))
        ways = sorted(runs.get(site, ()))
        fused, fell_back = ([rows for rows, ran in ways if ran is way] for way in (True, False))
        found.append(Rewrite(fusion, description, fused, fell_back))
    return found
