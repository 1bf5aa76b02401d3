// All-reduce over a team's shared memory.
#pragma once

#include <vector>

#include "job.h"

namespace accel {

class AllReduce {
 public:
  AllReduce(Team& team, TradeFn trade);
  // `job.out` is `job.in` itself, or disjoint from it.
  Outcome run(const Job& job, Monitor& monitor);

 private:
  Outcome one_shot(const Job& job, Monitor& monitor);
  Outcome two_shot(const Job& job, Monitor& monitor);
  Outcome later_rounds(const Job& job, size_t span, Monitor& monitor);
  void advance(const Job& job, size_t span, ptrdiff_t round);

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
