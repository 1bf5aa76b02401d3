// Each goes a piece per step: ranks stage the piece in their slots, pass a barrier, and read each
// other's. Staging the next piece needs no further wait, as it goes to the other slot.
#include "one_way.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "float_mode.h"

namespace accel {
namespace {

// Calls `stage(at, bytes)` and, after a barrier, `take(at, bytes)` for each piece of the job.
template <class Stage, class Take>
Outcome stream(Team& team, const Job& job, size_t piece_bytes, Monitor& monitor, Stage stage,
               Take take) {
  if (team.fault()) return Outcome::kStopped;
  if (job.bytes == 0) return agree(team, job.signature, monitor);
  const size_t pieces_per_tick = divide_up(kTickBytes, team.size() * piece_bytes);
  for (size_t at = 0, index = 1; at < job.bytes; at += piece_bytes, ++index) {
    const size_t bytes = std::min(piece_bytes, job.bytes - at);
    stage(at, bytes);
    if (at == 0) {
      const Outcome outcome = agree(team, job.signature, monitor);
      if (outcome != Outcome::kDone) return outcome;
    } else if ((index % pieces_per_tick == 0 && !monitor.tick(0)) || !team.barrier(monitor)) {
      return Outcome::kStopped;
    }
    take(at, bytes);
  }
  return Outcome::kDone;
}

// A few bytes go right behind the step counter, and arrive with it.
char* place_for(size_t bytes, const Team& team, int rank, uint64_t step) {
  return bytes <= kInlineBytes ? team.header(rank, step).payload : team.cell(rank, step, 0);
}

}  // namespace

Outcome reduce_scatter(Team& team, const Job& job, Monitor& monitor) {
  const int me = team.rank(), size = team.size();
  const auto cell = [&](size_t bytes, int rank, uint64_t step, int owner) {
    return size * bytes <= kInlineBytes ? team.header(rank, step).payload + owner * bytes
                                        : team.cell(rank, step, owner);
  };
  const auto stage = [&](size_t at, size_t bytes) {
    for (int turn = 1; turn < size; ++turn) {
      const int owner = (me + turn) % size;
      std::memcpy(cell(bytes, me, team.step() + 1, owner), job.in + owner * job.bytes + at, bytes);
    }
  };
  std::vector<const char*> sources(size);
  const auto take = [&](size_t at, size_t bytes) {
    for (int rank = 0; rank < size; ++rank) sources[rank] = cell(bytes, rank, team.step(), me);
    sources[me] = job.in + me * job.bytes + at;
    char* target = job.out + at;
    job.reduce(sources.data(), size, &target, 1, 0, bytes);
  };
  const DefaultFloatMode mode;
  return stream(team, job, team.cell_bytes(), monitor, stage, take);
}

Outcome all_gather(Team& team, const Job& job, Monitor& monitor) {
  const int me = team.rank(), size = team.size();
  const auto stage = [&](size_t at, size_t bytes) {
    std::memcpy(place_for(bytes, team, me, team.step() + 1), job.in + at, bytes);
  };
  const auto take = [&](size_t at, size_t bytes) {
    for (int turn = 0; turn < size; ++turn) {
      const int rank = (me + turn) % size;
      const char* from = rank == me ? job.in + at : place_for(bytes, team, rank, team.step());
      char* to = job.out + rank * job.bytes + at;
      if (to != from) std::memcpy(to, from, bytes);
    }
  };
  return stream(team, job, size * team.cell_bytes(), monitor, stage, take);
}

Outcome broadcast(Team& team, const Job& job, int root, Monitor& monitor) {
  const bool gives = team.rank() == root;
  const auto stage = [&](size_t at, size_t bytes) {
    if (gives) std::memcpy(place_for(bytes, team, root, team.step() + 1), job.in + at, bytes);
  };
  const auto take = [&](size_t at, size_t bytes) {
    if (!gives) std::memcpy(job.out + at, place_for(bytes, team, root, team.step()), bytes);
  };
  return stream(team, job, team.size() * team.cell_bytes(), monitor, stage, take);
}

Outcome sum_and_norm(Team& team, const Job& job, const NormJob& then, Monitor& monitor) {
  const int me = team.rank(), size = team.size();
  const size_t row_bytes = job.bytes / then.norm.rows;
  const auto stage = [&](size_t at, size_t bytes) {
    std::memcpy(place_for(bytes, team, me, team.step() + 1), job.in + at, bytes);
  };
  std::vector<const char*> sources(size);
  const auto take = [&](size_t at, size_t bytes) {
    for (int rank = 0; rank < size; ++rank) {
      sources[rank] = rank == me ? job.in + at : place_for(bytes, team, rank, team.step());
    }
    char* target = job.out + at;
    for (size_t start = 0, row = at / row_bytes; start < bytes; start += row_bytes, ++row) {
      job.reduce(sources.data(), size, &target, 1, start, start + row_bytes);
      then.kernel(then.norm, row, row + 1);
    }
  };
  const DefaultFloatMode mode;
  return stream(team, job, size * team.cell_bytes() / row_bytes * row_bytes, monitor, stage, take);
}

}  // namespace accel
