"""Describes which ranks are on which host, and which of them can be reduced within a host.

accel always adds ranks in the canonical order, a fixed pairwise tree: ((0+1)+(2+3))+... A host can
reduce ranks locally only if they form a whole subtree. A block is such a subtree that cannot be
extended without including another host's rank. For example, with ranks 0-2 on one host and 3-5 on
another, the blocks are [0, 1], [2], [3] and [4, 5].
"""

from collections.abc import Iterator, Sequence

from accel.tensors.numerics import halves


class Placement:
    """Groups ranks into hosts and blocks. Ranks with equal `host_by_rank` values share a host."""

    def __init__(self, host_by_rank: Sequence[object]) -> None:
        ranks_of: dict[object, list[int]] = {}
        for rank, host in enumerate(host_by_rank):
            ranks_of.setdefault(host, []).append(rank)
        self.size = len(host_by_rank)
        #: The ranks of each host, in ascending order. A host's first rank is its leader.
        self.hosts = list(ranks_of.values())
        self._host_of = [ranks_of[host] for host in host_by_rank]
        #: The blocks, as ranges of ranks, in rank order.
        self.blocks = list(self._split(range(self.size)))

    def host_of(self, rank: int) -> list[int]:
        """Returns all ranks on the same host as `rank`."""
        return self._host_of[rank]

    def proxy(self, host: Sequence[int], owner: int) -> int:
        """Returns the rank of `host` that handles that host's traffic with the rank `owner`.

        That is `owner` itself if it is on `host`. Other owners are spread over the host's ranks.
        """
        home = self._host_of[owner]
        return owner if home[0] == host[0] else host[(home[0] + home.index(owner)) % len(host)]

    def is_regular(self) -> bool:
        """Returns whether reducing within each host, then across hosts, keeps the canonical order.

        It does if each host is one block, and all hosts have the same number of ranks, except that
        the last may have fewer.
        """
        *full, last = map(len, self.blocks)
        return len(self.blocks) == len(self.hosts) and len(set(full)) <= 1 and last <= full[0]

    def _split(self, ranks: range) -> Iterator[range]:
        if all(self._host_of[rank] is self._host_of[ranks[0]] for rank in ranks):
            yield ranks
        else:
            for half in halves(ranks):
                yield from self._split(half)
