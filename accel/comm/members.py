"""The ranks of a group, and how error messages name them."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch.distributed import ProcessGroup

from ..base import torch_internals


@dataclass(frozen=True)
class Members:
    """A group's ranks. Unlike the group, this can be kept without keeping its connections open."""

    rank: int
    size: int
    #: None for a group outside torch's world.
    global_ranks: Sequence[int] | None

    @classmethod
    def of(cls, group: ProcessGroup) -> "Members":
        return cls(group.rank(), group.size(), torch_internals.global_ranks(group))

    @property
    def peers(self) -> list[int]:
        """The other ranks, starting with the next, so that not all turn to rank 0 first."""
        return [(self.rank + step) % self.size for step in range(1, self.size)]

    def name(self, ranks: Sequence[int]) -> str:
        """Names group ranks, adding their global ranks where those differ."""
        in_world = [self.global_ranks[rank] for rank in ranks] if self.global_ranks else ranks
        if list(in_world) == list(ranks):
            return name_ranks(ranks)
        return f"{name_ranks(ranks)} (global {name_ranks(in_world)})"

    def summarise(self, by_rank: Sequence[str | None]) -> str:
        """Who said what, leaving out those who said nothing."""
        ranks_of: dict[str, list[int]] = {}
        for rank, text in enumerate(by_rank):
            if text:
                ranks_of.setdefault(text, []).append(rank)
        return "; ".join(f"{self.name(ranks)}: {text}" for text, ranks in ranks_of.items())


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'' if len(ranks) == 1 else 's'} {', '.join(map(str, ranks))}"
