// All-reduce through shared memory. team.h defines slots, cells and steps.
//
// Small tensors use a one-shot algorithm: every rank writes its whole tensor to shared memory, and
// then reduces all ranks' tensors itself.
//
// Larger tensors use a two-shot algorithm. The tensor is split into one contiguous shard per rank,
// and that rank is the shard's owner. Each shard is split into cell-sized pieces. Rounds are
// separated by barriers, and each piece takes three consecutive rounds:
//
//   stage    each rank copies its piece of a peer's shard into its cell for that peer;
//   reduce   the owner reduces those cells with its own piece, and writes the result to them all;
//   collect  each rank copies the result from its cell to its output tensor.
//
// The cost is dominated by moving cache lines between cores. Writing the result into the cell that
// was just read moves each line once in each direction. A separate result buffer would cost more,
// because the writer would have to reclaim its lines from the readers before each reuse. For the
// same reason, one pass over a cell both collects the old piece and stages the new one.
//
// Within a round, the three phases are interleaved in small tiles. Cache misses to main memory then
// overlap with misses to other cores.
#include "all_reduce.h"

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "float_mode.h"

namespace accel {
namespace {

// The combined size of one tile of every shard, unless that would make a tile under kMinTileBytes.
constexpr size_t kAllTilesBytes = 1024;
constexpr size_t kMinTileBytes = 256;
// How many bytes ahead the input tensor is prefetched.
constexpr size_t kPrefetchDistance = 1024;
// One-shot reads every rank's tensor. Beyond this many bytes in all, a second barrier costs less.
constexpr size_t kOneShotBytes = 8192;

// Prefetches bytes [from, to) in the exclusive cache state. A plain read would leave the lines
// shared, and the write that follows would need another round trip to the other core.
void prefetch_for_write(const char* memory, size_t from, size_t to) {
  for (size_t at = from; at < to; at += kCacheLine) {
#if defined(__x86_64__)
    asm("prefetchw %0" : : "m"(memory[at]));
#else
    __builtin_prefetch(memory + at, 1);
#endif
  }
}

// Prefetches the input that follows bytes [from, to) by kPrefetchDistance. That may be past the
// tensor's end, which is harmless for a prefetch.
void read_ahead(const char* tensor, size_t from, size_t to) {
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(tensor) + kPrefetchDistance;
  for (size_t at = from; at < to; at += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + at), 0, 2);
  }
}

}  // namespace

AllReduce::AllReduce(Team& team, SwapCellFn swap_cell)
    : team_(team),
      swap_cell_(swap_cell),
      tile_bytes_(std::max(kMinTileBytes, kAllTilesBytes / team.size() / kCacheLine * kCacheLine)),
      sources_(team.size()),
      targets_(team.size()),
      swaps_(team.size() - 1) {}

Outcome AllReduce::run(const Job& job, Monitor& monitor) {
  if (team_.fault()) return Outcome::kStopped;
  const DefaultFloatMode mode;
  const size_t most = std::clamp(kOneShotBytes / team_.size(), kInlineBytes, kPayloadBytes);
  const bool small = job.bytes <= std::min(most, team_.cell_bytes());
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
  // The next call is likely to be the same, and can then write without waiting for the readers'
  // caches. The header's first line is left alone, because a peer may already be polling it.
  const char* next = reinterpret_cast<char*>(&team_.header(team_.rank(), step + 1));
  prefetch_for_write(next, kCacheLine, offsetof(Team::Header, payload) + job.bytes);
  return Outcome::kDone;
}

Outcome AllReduce::two_shot(const Job& job, Monitor& monitor) {
  const size_t shard = divide_up(job.bytes, team_.size() * kCacheLine) * kCacheLine;
  advance(job, shard, 0);
  const Outcome agreement = agree(team_, job.signature, monitor);
  if (agreement != Outcome::kDone) return agreement;

  const ptrdiff_t pieces = divide_up(shard, team_.cell_bytes());
  const ptrdiff_t rounds_per_tick = divide_up(kTickBytes, team_.size() * team_.cell_bytes());
  for (ptrdiff_t round = 1; round <= pieces; ++round) {
    advance(job, shard, round);
    if (round % rounds_per_tick == 0 && !monitor.tick(0)) return Outcome::kStopped;
    if (!team_.barrier(monitor)) return Outcome::kStopped;
  }
  advance(job, shard, pieces + 1);
  return Outcome::kDone;
}

// Stages piece `round`, reduces piece `round - 1` and collects piece `round - 2`.
void AllReduce::advance(const Job& job, size_t shard, ptrdiff_t round) {
  const int me = team_.rank(), size = team_.size();
  const uint64_t step = team_.step();

  struct Piece {
    size_t offset, bytes;
  };
  const auto piece = [&](int owner, ptrdiff_t index) -> Piece {
    if (index < 0) return {0, 0};
    const size_t begin = owner * shard + index * team_.cell_bytes();
    const size_t end = std::min({begin + team_.cell_bytes(), (owner + 1) * shard, job.bytes});
    return begin < end ? Piece{begin, end - begin} : Piece{0, 0};
  };

  const Piece mine = piece(me, round - 1);
  sources_[me] = job.in + mine.offset;
  targets_[me] = job.out + mine.offset;
  size_t longest = mine.bytes;
  for (int i = 0; i < size - 1; ++i) {
    const int peer = (me + 1 + i) % size;
    const Piece in = piece(peer, round), out = piece(peer, round - 2);
    swaps_[i] = {team_.cell(me, step + 1, peer), job.in + in.offset, job.out + out.offset, in.bytes,
                 out.bytes};
    sources_[peer] = targets_[peer] = team_.cell(peer, step, me);
    longest = std::max({longest, in.bytes, out.bytes});
  }

  for (size_t at = 0; at < longest; at += tile_bytes_) {
    const size_t next = at + tile_bytes_, after_next = next + tile_bytes_;
    for (const Swap& swap : swaps_) {
      const size_t in_end = std::clamp(swap.in_bytes, at, next);
      const size_t out_end = std::clamp(swap.out_bytes, at, next);
      prefetch_for_write(swap.cell, next,
                         std::min(after_next, std::max(swap.in_bytes, swap.out_bytes)));
      prefetch_for_write(swap.out, next, std::min(after_next, swap.out_bytes));
      read_ahead(swap.in, at, in_end);
      if (in_end == out_end) {
        if (in_end > at) swap_cell_(swap.cell + at, swap.in + at, swap.out + at, in_end - at);
        continue;
      }
      if (out_end > at) swap_cell_(swap.cell + at, nullptr, swap.out + at, out_end - at);
      if (in_end > at) swap_cell_(swap.cell + at, swap.in + at, nullptr, in_end - at);
    }
    if (at < mine.bytes) {
      for (int peer = 0; peer < size; ++peer) {
        if (peer == me) continue;
        prefetch_for_write(sources_[peer], next, std::min(after_next, mine.bytes));
      }
      read_ahead(sources_[me], at, std::min(next, mine.bytes));
      job.reduce(sources_.data(), size, targets_.data(), size, at, std::min(next, mine.bytes));
    }
  }
}

void reduce_in_place(ReduceFn reduce, const std::vector<char*>& tensors, size_t begin, size_t end) {
  const int count = static_cast<int>(tensors.size());
  for (size_t at = begin; at < end; at += kMinTileBytes) {
    const size_t ahead = at + kPrefetchDistance;
    for (char* tensor : tensors) {
      prefetch_for_write(tensor, ahead, std::min(end, ahead + kMinTileBytes));
    }
    reduce(tensors.data(), count, tensors.data(), count, at, std::min(end, at + kMinTileBytes));
  }
}

}  // namespace accel
