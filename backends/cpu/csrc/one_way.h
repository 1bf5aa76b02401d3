// The shared-memory collectives in which data moves one way: one rank writes it and others read it.
// (In the two-shot all-reduce, by contrast, the reader writes a result back.)
#pragma once

#include "job.h"

namespace accel {

// `job.in` holds one part of `job.bytes` bytes per rank. `job.out` must either be one of those
// parts or not overlap `job.in`.
Outcome reduce_scatter(Team& team, const Job& job, Monitor& monitor);

// `job.out` holds one part of `job.bytes` bytes per rank. `job.in` must either be this rank's part
// or not overlap `job.out`.
Outcome all_gather(Team& team, const Job& job, Monitor& monitor);

// Copies `job.in` on `root` to `job.out` on every other rank.
Outcome broadcast(Team& team, const Job& job, int root, Monitor& monitor);

// Runs a fused all-reduce and RMSNorm. Every rank reads all of each peer's `job.in`, sums into
// `job.out`, and applies `then` to each row as soon as it is summed. One row must fit in a slot.
Outcome sum_and_norm(Team& team, const Job& job, const NormJob& then, Monitor& monitor);

}  // namespace accel
