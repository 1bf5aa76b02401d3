// Small tensors take one shot: every rank publishes its whole tensor and reduces all of them.
//
// Larger ones take two. The tensor is cut into one span per rank, its owner, and the spans stream
// through the cells, a piece per round. A piece passes through three consecutive rounds:
//
//   stage    each rank copies its piece of a peer's span into the cell meant for that peer;
//   reduce   the owner combines those cells with its own piece, and overwrites them all;
//   collect  each rank copies the result from its cell to its tensor.
//
// Moving cache lines between cores is the whole cost, and answering in the cell that was just read
// moves each line once per direction. A separate result buffer would also have to be taken back
// from its readers before each reuse. For the same reason a cell is collected and staged again in
// one pass. Within a round the three jobs take turns in small tiles, which keeps misses to memory
// and misses to other cores in flight together.
#include "all_reduce.h"

#include <algorithm>
#include <cstring>

#include "float_mode.h"

namespace accel {
namespace {

// All spans together advance by about this much per turn.
constexpr size_t kTurnBytes = 1024;
constexpr size_t kLeastTileBytes = 256;
// How far ahead the tensor is prefetched.
constexpr size_t kTensorLead = 1024;
constexpr size_t kPiecesWorthRestarting = 4;

// Asks for the lines exclusively: a plain read would share them, and the write after it would
// have to go back to the other core.
void claim(const char* memory, size_t from, size_t to) {
  for (size_t at = from; at < to; at += kCacheLine) {
#if defined(__x86_64__)
    asm("prefetchw %0" : : "m"(memory[at]));
#else
    __builtin_prefetch(memory + at, 1);
#endif
  }
}

// May run past the tensor's end, which a prefetch is allowed to do.
void read_ahead(const char* tensor, size_t from, size_t to) {
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(tensor) + kTensorLead;
  for (size_t at = from; at < to; at += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + at), 0, 2);
  }
}

bool any_wants_long_steps(const Team& team) {
  for (int rank = 0; rank < team.size(); ++rank) {
    if (team.header(rank, team.step()).wants_long_steps) return true;
  }
  return false;
}

}  // namespace

AllReduce::AllReduce(Team& team, TradeFn trade)
    : team_(team),
      trade_(trade),
      tile_bytes_(std::max(kLeastTileBytes, kTurnBytes / team.size() / kCacheLine * kCacheLine)),
      sources_(team.size()),
      targets_(team.size()),
      lanes_(team.size() - 1) {}

Outcome AllReduce::run(const Job& job, Monitor& monitor) {
  if (team_.fault()) return Outcome::kStopped;
  const DefaultFloatMode mode;
  const bool small = job.bytes <= std::min(kInlineBytes, team_.cell_bytes());
  return small ? one_shot(job, monitor) : two_shot(job, monitor);
}

Outcome AllReduce::one_shot(const Job& job, Monitor& monitor) {
  const uint64_t step = team_.step() + 1;
  if (job.bytes) std::memcpy(team_.header(team_.rank(), step).payload, job.in, job.bytes);
  const Outcome outcome = agree(team_, job.signature, monitor);
  if (outcome != Outcome::kDone) return outcome;
  for (int rank = 0; rank < team_.size(); ++rank) sources_[rank] = team_.header(rank, step).payload;
  sources_[team_.rank()] = job.in;
  job.reduce(sources_.data(), team_.size(), &job.out, 1, 0, job.bytes);
  return Outcome::kDone;
}

Outcome AllReduce::two_shot(const Job& job, Monitor& monitor) {
  const size_t span = divide_up(job.bytes, team_.size() * kCacheLine) * kCacheLine;
  advance(job, span, 0);
  team_.header(team_.rank(), team_.step() + 1).wants_long_steps = job.wants_long_steps;
  const Outcome agreement = agree(team_, job.signature, monitor);
  if (agreement != Outcome::kDone) return agreement;

  const bool is_long = span > kPiecesWorthRestarting * team_.cell_bytes();
  if (!is_long || !any_wants_long_steps(team_)) return later_rounds(job, span, monitor);
  // The cells change, so the first piece is staged again.
  team_.take_long_steps(true);
  advance(job, span, 0);
  const bool passed = team_.barrier(monitor);
  const Outcome outcome = passed ? later_rounds(job, span, monitor) : Outcome::kStopped;
  team_.take_long_steps(false);
  return outcome;
}

Outcome AllReduce::later_rounds(const Job& job, size_t span, Monitor& monitor) {
  const ptrdiff_t pieces = divide_up(span, team_.cell_bytes());
  const ptrdiff_t rounds_per_tick = divide_up(kTickBytes, team_.size() * team_.cell_bytes());
  for (ptrdiff_t round = 1; round <= pieces; ++round) {
    advance(job, span, round);
    if (round % rounds_per_tick == 0 && !monitor.tick(0)) return Outcome::kStopped;
    if (!team_.barrier(monitor)) return Outcome::kStopped;
  }
  advance(job, span, pieces + 1);
  return Outcome::kDone;
}

// Stages piece `round`, reduces piece `round - 1` and collects piece `round - 2`.
void AllReduce::advance(const Job& job, size_t span, ptrdiff_t round) {
  const int me = team_.rank(), size = team_.size();
  const uint64_t step = team_.step();

  struct Piece {
    size_t offset, bytes;
  };
  const auto piece = [&](int owner, ptrdiff_t index) -> Piece {
    if (index < 0) return {0, 0};
    const size_t begin = owner * span + index * team_.cell_bytes();
    const size_t end = std::min({begin + team_.cell_bytes(), (owner + 1) * span, job.bytes});
    return begin < end ? Piece{begin, end - begin} : Piece{0, 0};
  };

  const Piece mine = piece(me, round - 1);
  sources_[me] = job.in + mine.offset;
  targets_[me] = job.out + mine.offset;
  size_t longest = mine.bytes;
  for (int i = 0; i < size - 1; ++i) {
    const int peer = (me + 1 + i) % size;
    const Piece in = piece(peer, round), out = piece(peer, round - 2);
    lanes_[i] = {team_.cell(me, step + 1, peer), job.in + in.offset, job.out + out.offset, in.bytes,
                 out.bytes};
    sources_[peer] = targets_[peer] = team_.cell(peer, step, me);
    longest = std::max({longest, in.bytes, out.bytes});
  }

  for (size_t at = 0; at < longest; at += tile_bytes_) {
    const size_t next = at + tile_bytes_, after_next = next + tile_bytes_;
    for (const Lane& lane : lanes_) {
      const size_t in_end = std::clamp(lane.in_bytes, at, next);
      const size_t out_end = std::clamp(lane.out_bytes, at, next);
      claim(lane.cell, next, std::min(after_next, std::max(lane.in_bytes, lane.out_bytes)));
      claim(lane.out, next, std::min(after_next, lane.out_bytes));
      read_ahead(lane.in, at, in_end);
      if (in_end == out_end) {
        if (in_end > at) trade_(lane.cell + at, lane.in + at, lane.out + at, in_end - at);
        continue;
      }
      if (out_end > at) trade_(lane.cell + at, nullptr, lane.out + at, out_end - at);
      if (in_end > at) trade_(lane.cell + at, lane.in + at, nullptr, in_end - at);
    }
    if (at < mine.bytes) {
      for (int peer = 0; peer < size; ++peer) {
        if (peer != me) claim(sources_[peer], next, std::min(after_next, mine.bytes));
      }
      read_ahead(sources_[me], at, std::min(next, mine.bytes));
      job.reduce(sources_.data(), size, targets_.data(), size, at, std::min(next, mine.bytes));
    }
  }
}

}  // namespace accel
