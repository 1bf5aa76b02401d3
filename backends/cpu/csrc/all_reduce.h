// All-reduce over a team's shared memory.
#pragma once

#include <vector>

#include "kernels.h"
#include "team.h"

namespace accel {

struct Reduction {
  Signature signature;
  ReduceFn reduce;
  const char* in;
  char* out;  // `in` itself, or disjoint from it
  size_t bytes;
};

enum class Outcome {
  kDone,
  kMismatch,  // nothing was written; each rank's signature is in its header for the current step
  kStopped,   // by the monitor or by the team's fault
};

class AllReduce {
 public:
  AllReduce(Team& team, TradeFn trade);
  Outcome run(const Reduction& job, Monitor& monitor);

 private:
  Outcome agree(const Signature& signature, Monitor& monitor);
  Outcome one_shot(const Reduction& job, Monitor& monitor);
  Outcome two_shot(const Reduction& job, Monitor& monitor);
  void advance(const Reduction& job, size_t span, ptrdiff_t round);

  // One peer's share of a round of two_shot.
  struct Lane {
    char* cell;
    const char* in;
    char* out;
    size_t in_bytes, out_bytes;
  };

  Team& team_;
  const TradeFn trade_;
  const size_t tile_bytes_;
  std::vector<const char*> sources_;
  std::vector<char*> targets_;
  std::vector<Lane> lanes_;
};

}  // namespace accel
