"""Records how each fused operator has run, for `accel.fusion.Backend.report`."""

import collections

#: Maps each site (the id of one place in a graph that a fusion pass rewrote) to the pairs (number
#: of rows, whether a fused kernel ran) seen there so far.
runs: collections.defaultdict[str, set[tuple[int, bool]]] = collections.defaultdict(set)
