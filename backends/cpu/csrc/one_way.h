// The collectives in which a byte crosses between cores once: written by one rank, read by others.
#pragma once

#include "job.h"

namespace accel {

// `in` has a part of `job.bytes` for each rank. `out` is one of those parts, or disjoint from all.
Outcome reduce_scatter(Team& team, const Job& job, Monitor& monitor);

// `out` has a part of `job.bytes` for each rank. `in` is this rank's part, or disjoint from all.
Outcome all_gather(Team& team, const Job& job, Monitor& monitor);

// From `root`'s `in` to every other rank's `out`.
Outcome broadcast(Team& team, const Job& job, int root, Monitor& monitor);

// Every rank reads all of every other's `in`, and norms each row of the sum, `out`, as soon as it
// has it. A row must fit a rank's slot.
Outcome sum_and_norm(Team& team, const Job& job, const NormJob& then, Monitor& monitor);

}  // namespace accel
