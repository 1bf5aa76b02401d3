"""Which ranks share memory, and what the canonical order lets them add up among themselves."""

from collections.abc import Iterator, Sequence

from accel.tensors.numerics import halves


class Placement:
    def __init__(self, host_by_rank: Sequence[object]) -> None:
        ranks_of: dict[object, list[int]] = {}
        for rank, host in enumerate(host_by_rank):
            ranks_of.setdefault(host, []).append(rank)
        self.size = len(host_by_rank)
        #: Each host's ranks. Its first is its leader.
        self.hosts = list(ranks_of.values())
        self._host_of = [ranks_of[host] for host in host_by_rank]
        #: The largest nodes of the tree whose ranks are all on one host, left to right.
        self.blocks = list(self._split(range(self.size)))

    def host_of(self, rank: int) -> list[int]:
        return self._host_of[rank]

    def proxy(self, host: Sequence[int], owner: int) -> int:
        """The rank of `host` that deals with `owner`, a rank of any host."""
        home = self._host_of[owner]
        return owner if home[0] == host[0] else host[(home[0] + home.index(owner)) % len(host)]

    def is_regular(self) -> bool:
        """Whether the canonical tree over the ranks is the canonical tree over the hosts' sums."""
        *full, last = map(len, self.blocks)
        return len(self.blocks) == len(self.hosts) and len(set(full)) <= 1 and last <= full[0]

    def _split(self, ranks: range) -> Iterator[range]:
        if all(self._host_of[rank] is self._host_of[ranks[0]] for rank in ranks):
            yield ranks
        else:
            for half in halves(ranks):
                yield from self._split(half)
