"""Records how each fused operator has run, for `accel.fusion.Backend.report`."""

import collections

#: For each place that a pass rewrote: the (number of rows, whether a fused kernel ran) seen so far.
runs: collections.defaultdict[str, set[tuple[int, bool]]] = collections.defaultdict(set)
