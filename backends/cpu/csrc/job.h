// One collective call on a team, and the check that opens it.
#pragma once

#include "kernels.h"
#include "team.h"

namespace accel {

struct Job {
  Signature signature;
  ReduceFn reduce;  // null for a call that only moves bytes
  const char* in;
  char* out;
  size_t bytes;                   // of the smaller of `in` and `out`
  bool wants_long_steps = false;  // see Team::take_long_steps; one rank's wish is enough
};

struct NormJob {
  NormFn kernel;
  Norm norm;
};

enum class Outcome {
  kDone,
  kMismatch,  // nothing was written; each rank's signature is in its header for the current step
  kStopped,   // by the monitor or by the team's fault
};

// A call that never waits long still lets its monitor look this often.
constexpr size_t kTickBytes = size_t{32} << 20;

inline size_t divide_up(size_t n, size_t unit) { return (n + unit - 1) / unit; }

// A call's first barrier. Until it has passed, a rank writes to nothing but its own slot.
inline Outcome agree(Team& team, const Signature& signature, Monitor& monitor) {
  team.header(team.rank(), team.step() + 1).signature = signature;
  if (!team.barrier(monitor)) return Outcome::kStopped;
  for (int rank = 0; rank < team.size(); ++rank) {
    if (!(team.header(rank, team.step()).signature == signature)) return Outcome::kMismatch;
  }
  return Outcome::kDone;
}

}  // namespace accel
